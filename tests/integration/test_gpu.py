"""The device paths. Each test skips where its device is missing."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_post_hook

import trainer
from support import text
from support.formats import open_images
from support.nets import Net
from support.runs import config_for, difference, fit_all, rows, summary
from trainer.commands.profile import profile
from trainer.data import Request
from trainer.distributed.launch.spawn import spawn
from trainer.text import attention
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images

pytestmark = pytest.mark.gpu
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")
LAYOUTS = ["ddp", "zero1", "zero2", "zero3", "zero3-offload", "fsdp"]
ON_THE_DEVICE = ["augment.color_jitter=0.4", "augment.lighting=0.1", "augment.cutout=3", "augment.erase=0.5"]
ON_THE_DEVICE += ["augment.mixup=0.4", "augment.cutmix=1", "augment.sizes=[8,12]"]


def digits(device, *overrides):
    # A process of its own, because DeepSpeed and the process group stay bound to the first device they meet.
    return spawn(lambda: trainer.fit("digits", f"backend.device={device}", *overrides).summary, 1)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)])
def test_digits_in_each_precision(device, precision):
    result = digits(device, f"backend.precision={precision}")
    assert (result["device"], result["precision"]) == (device, precision) and result["val_top1"] >= 0.97


@cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_digits_under_zero3_with_offload(precision):
    assert (
        digits("cuda", "backend/zero3-offload", f"backend.precision={precision}", "optim.clip_norm=1")["val_top1"]
        >= 0.97
    )


@cuda
def test_every_strategy_ends_where_one_process_does(pictures, tmp_path):
    base = [config_for(pictures), "backend.device=cuda", "optim.clip_norm=0.2", "model.args.awkward=true"]
    alone = spawn(lambda: trainer.fit(base).dir, 1)
    processes = min(2, torch.cuda.device_count())
    cases = {layout: [f"backend/{layout}"] for layout in LAYOUTS}
    folders = spawn(lambda: fit_all(1, tmp_path, base, cases), processes)
    for folder in folders.values():
        assert summary(folder)["processes"] == processes
        assert difference(alone, folder) < 1e-5


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)])
def test_augmentation_on_the_device_is_that_of_the_cpu(pictures, device):
    config, batches = trainer.load_config(config_for(pictures), ON_THE_DEVICE), []
    for where in ("cpu", device):
        loader = prepare_images(config, open_images(config), torch.device(where), 1, InputDefaults()).train
        batches += loader.batches([Request(0, np.arange(16))])
    assert all(torch.allclose(ours, theirs.cpu(), atol=1e-2) for ours, theirs in zip(*batches, strict=True))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_synchronised_batchnorm_sees_the_whole_batch(pictures):
    base = [config_for(pictures), "backend.device=cuda", "model.name=convnet", "model.args.dropout=0", "train.steps=3"]
    whole = spawn(lambda: trainer.fit(base, "train.micro_batch_size=16").dir, 1)
    halves = trainer.fit(base, "train.micro_batch_size=8", "backend.processes=2", "backend.sync_batchnorm=true").dir
    assert difference(whole, halves) < 1e-4


@cuda
def test_batches_that_are_copied_on_a_side_stream_arrive_whole(pictures):
    config = trainer.load_config(config_for(pictures), "data.resident_mb=0", "data.workers=2", "data.image_size=224")
    requests, sums = [Request(epoch, np.arange(96)) for epoch in range(20)], []
    for where in ("cpu", "cuda"):
        loader = prepare_images(config, open_images(config), torch.device(where), 2, InputDefaults()).train
        sums.append(torch.stack([batch.inputs.double().sum((1, 2, 3)) for batch in loader.batches(requests)]).cpu())
    assert torch.allclose(*sums, atol=1)


@cuda
@pytest.mark.parametrize("mode", ["true", "reduce-overhead"])
def test_digits_compiled(mode):
    assert digits("cuda", f"backend.compile={mode}")["val_top1"] >= 0.97


@cuda
@pytest.mark.parametrize("layout", ["zero2", "zero3", "fsdp"])
def test_digits_with_bf16_weights_and_activation_checkpointing(layout):
    saving = ["backend.param_dtype=bf16", "backend.reduce_dtype=bf16", "backend.activation_checkpointing=true"]
    result = digits("cuda", f"backend/{layout}", saving, "backend.peak_tflops=100")
    assert result["val_top1"] >= 0.97 and 0 < result["mfu"] < 1 and result["peak_memory_bytes"] > 1e6


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=cuda), pytest.param("mps", marks=mps)])
def test_quantized_training(device):
    assert digits(device, "quantize.mode=qat")["val_top1"] >= 0.97


@cuda
def test_an_automatic_micro_batch_fits_the_gpu(pictures):
    large = ["model.name=resnet50", "data.image_size=1024", "train.batch_size=96", "train.micro_batch_size=auto"]
    settings = [config_for(pictures), "backend.device=cuda", "train.steps=2", *large]
    assert spawn(lambda: trainer.fit(settings).summary, 1)["steps"] == 2


@cuda
def test_the_profile_covers_every_phase(pictures):
    config = trainer.load_config(config_for(pictures), "backend.device=cuda", "backend/zero3", "ema.decay=0.9")
    phases = spawn(lambda: profile(config, 1, 2, None), 1)["phases"]
    assert all(phases[name]["min_ms"] > 0 for name in ("data", "forward", "backward", "optimizer"))


@cuda
def test_a_step_never_waits_for_the_gpu(pictures):
    calls = iter(range(1000))

    def loss(logits, labels):
        torch.cuda.set_sync_debug_mode("error" if 8 <= next(calls) < 40 else "default")
        return torch.nn.functional.cross_entropy(logits, labels)

    settings = ["backend.device=cuda", "log.every_steps=20", "eval.every_steps=20", "train.label_smoothing=0"]
    settings += [*ON_THE_DEVICE, "ema.decay=0.9"]
    assert trainer.fit(config_for(pictures), *settings, "optim.clip_norm=1", loss=loss).summary["steps"] == 20


@cuda
def test_exact_runs_have_one_digest(pictures, tmp_path):
    base = [config_for(pictures), "backend.device=cuda", "backend/exact", "model.name=resnet18", "optim.clip_norm=1"]
    alone = spawn(lambda: trainer.fit(base).summary, 1)
    cases = {layout: [f"backend/{layout}"] for layout in LAYOUTS if "offload" not in layout}
    folders = spawn(lambda: fit_all(1, tmp_path, base, cases), min(3, torch.cuda.device_count()))
    assert {summary(folder)["weights_sha256"] for folder in folders.values()} == {alone["weights_sha256"]}


@cuda
def test_every_backend_puts_every_tensor_on_the_gpu(pictures):
    def places(layout):
        model, seen = Net(awkward=True), set()

        def look(optimizer, *_):
            state = [value for own in optimizer.state.values() for value in own.values()]
            weights = [getattr(parameter, "ds_tensor", parameter) for parameter in model.parameters()]
            seen.update(tensor.device.type for tensor in (*state, *weights, *model.buffers()))

        with register_optimizer_step_post_hook(look):
            trainer.fit(config_for(pictures), "backend.device=cuda", "train.steps=1", f"backend/{layout}", model=model)
        return seen

    layouts = [layout for layout in LAYOUTS if "offload" not in layout]
    found = spawn(lambda: {layout: places(layout) for layout in layouts}, min(2, torch.cuda.device_count()))
    assert found == {layout: {"cuda"} for layout in layouts}


@cuda
@pytest.mark.parametrize("layout", ["ddp", "zero3", "fsdp"])
@pytest.mark.parametrize("recipe", ["sft", "dpo lora"])
def test_a_language_model_in_bf16_has_the_losses_that_it_has_on_a_cpu(recipe, layout):
    model = text.checkpoint("tiny", "Mistral", dtype=torch.bfloat16, sliding_window=9, head_dim=32)
    config = [*recipe.split(), f"model.name={model}", f"data.source={text.write_rows('a.jsonl', text.pairs(40))}"]

    def losses(*settings):
        return [
            row["train/loss"] for row in rows(trainer.fit(config, "train.steps=4", "log.every_steps=1", settings).dir)
        ]

    there = spawn(
        lambda: losses("backend.device=cuda", "backend/bf16", f"backend/{layout}", "run.dir=there"),
        min(2, torch.cuda.device_count()),
    )
    assert there == pytest.approx(spawn(lambda: losses("backend.device=cpu", "backend.precision=fp32"), 1), rel=0.02)


@cuda
def test_the_varlen_kernel_is_of_use():
    query, key = (torch.randn(1, heads, 8, 64, device="cuda", dtype=torch.bfloat16) for heads in (4, 2))
    assert attention._agrees(query, key, key, 0, None) and attention._agrees(query, key, key, 5, 0.1)


@cuda
def test_exact_takes_a_net_with_adaptive_pooling_and_jpegs_are_decoded_on_the_device(pictures):
    for path in list(Path(pictures).rglob("*.png")):
        (copy := Path("jpegs", path.relative_to(pictures)).with_suffix(".jpg")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.open(path).convert("RGB").resize((48, 48)).save(copy)
    config = [
        "data.source=jpegs",
        "model.name=vgg11",
        "data.image_size=40",
        "augment.crop_scale=[0.5,1]",
        "data.decode=device",
    ]
    config += ["train.steps=3", "train.batch_size=16", "optim.lr=0.001", "backend.device=cuda", "backend/exact"]
    first, second = spawn(lambda: [trainer.fit(config, f"run.dir={name}").summary for name in "ab"], 1)
    assert first["weights_sha256"] == second["weights_sha256"]
