"""Every shipped config trains, and each classic one has the numbers of the script that it stands for."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

import trainer
from support.formats import flat, open_images, write_netcdf
from support.images import CLASSES, write_folders
from support.runs import rows, summary
from trainer import load_config
from trainer.config.files import shipped_configs
from trainer.config.plan import make_plan
from trainer.data import Request
from trainer.optim import learning_rate, make_optimizer
from trainer.tasks.choice import TaskRequest, supervised_task
from trainer.vision.models import build_model
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images

IMAGENET, MNIST, CIFAR = 1_281_167, 60_000, 40_000
RMSPROP = ("cifar10-nasbench101", "optim/nasbench101-rmsprop")
TEXT = ("sft", "dpo", "pretrain", "text-classification", "lora")  # test_text_recipes.py trains these
# Smaller than the recipes' own models, where those would take most of the suite's time.
SHRUNK = {
    "imagenet-vit": ["model.name=timm/vit_tiny_patch16_224", "model.args.depth=1"],
    "cifar10-darts": ["model.args.cells=3", "model.args.nodes=1"],
    "imagenet-resnet50-modern": ["augment.sizes=[24]"],
    "finetune": ["model.pretrained=false"],
}


@pytest.mark.parametrize("name", [name for name in shipped_configs() if not name.startswith(("backend/", *TEXT))])
@pytest.mark.slow
def test_every_config_trains(name, pictures):
    layers = RMSPROP if name == RMSPROP[1] else name
    small = [
        f"data.source={pictures}",
        "data.image_size=32",
        "train.batch_size=4",
        "train.steps=2",
        "data.holdout=0.05",
    ]
    result = trainer.fit(layers, small, SHRUNK.get(name, []), "eval.batch_size=32", "checkpoint.keep=1", "run.dir=run")
    assert result.summary["steps"] == 2 and math.isfinite(result.summary["train_loss"])
    assert {"images_per_second", "step_seconds", "data_seconds", "hours_left"} < rows("run")[-1].keys()
    if name == "cifar10-nasbench101":
        assert [result.summary[f"{split}_samples"] for split in ("train", "val", "test")] == [90, 6, 23]


def cosine(peak, epoch):
    return peak * (1 + math.cos(math.pi * epoch / 108)) / 2


STEPPED = {0: 0.1, 29.99: 0.1, 30: 0.01, 59.99: 0.01, 60: 1e-3, 79.99: 1e-3, 80: 1e-4, 89.99: 1e-4}
# The samples, batch, epochs, momentum and decay; whether one-dimensional weights decay; and the rate by epoch.
CLASSIC = {
    "mnist-resnet18": (MNIST, 64, 10, 0.5, 0, True, {0: 0.01, 9.99: 0.01}),
    "mnist-mlp": (MNIST, 128, 1, 0, 0, True, {0: 0.01, 0.99: 0.01}),
    "imagenet-resnet50-s3": (IMAGENET, 256, 10, 0.9, 1e-4, True, {0: 0.1, 6.99: 0.1, 7: 0.01, 9.99: 0.01}),
    "imagenet-resnet18": (IMAGENET, 32 * 8, 90, 0.9, 1e-4, True, STEPPED),
    "imagenet-resnet50": (IMAGENET, 32 * 8, 90, 0.9, 1e-4, True, STEPPED),
    "imagenet-shufflenet": (IMAGENET, 128 * 8, None, 0.9, 4e-5, False, {0: 0.0625 * 8}),
    "imagenet-mobilenet": (IMAGENET, 128 * 8, 240, 0.9, 4e-5, False, {0: 0.0625 * 8, 60: 0.375, 180: 0.125}),
    "imagenet-resnet18-qat": (IMAGENET, 32 * 8, 12, 0.9, 1e-4, True, {0: 0.000125 * 8, 5.99: 1e-3, 6: 1e-4}),
    "imagenet-mobilenet-qat": (IMAGENET, 64 * 8, 30, 0.9, 4e-5, False, {0: 0.0015625 * 8, 15: 0.00625}),
    "imagenet-shufflenet-qat": (IMAGENET, 64 * 8, 30, 0.9, 4e-5, False, {0: 0.0015625 * 8, 15: 0.00625}),
    "cifar10-nasbench101": (
        CIFAR,
        256,
        108,
        0.9,
        1e-4,
        True,
        {e: cosine(0.05, int(e)) for e in (0, 0.9, 1, 54.5, 107.9)},
    ),
    RMSPROP: (CIFAR, 256, 108, 0.9, 1e-4, True, {0: 0.2, 54: 0.1}),
}


@pytest.mark.parametrize("name", CLASSIC, ids=str)
def test_a_classic_recipe_has_its_lrs_and_decay_groups(name, tmp_path):
    samples, batch, epochs, momentum, decay, decays_all, rates = CLASSIC[name]
    config = load_config(name)
    plan = make_plan(config, samples, 8)
    assert plan.batch_size == batch and (epochs is None or plan.steps == epochs * (samples // batch))
    for epoch, lr in rates.items():
        assert learning_rate(config, plan, int(epoch * (samples // batch))) == pytest.approx(lr)
    model = build_model(config.model, 10, (3, 28, 28), tmp_path)
    optimizer, _ = make_optimizer(config, model, set())
    assert type(optimizer) is (torch.optim.RMSprop if name == RMSPROP else torch.optim.SGD)
    assert optimizer.defaults["momentum"] == momentum and optimizer.defaults.get("eps", 1.0) == 1.0
    decays = {parameter: group["weight_decay"] for group in optimizer.param_groups for parameter in group["params"]}
    assert decays == {p: decay if decays_all or p.ndim > 1 else 0 for p in model.parameters()}


def test_shufflenet_settles_at_lr_0_and_saves_every_10000_steps():
    config = load_config("imagenet-shufflenet")
    plan = make_plan(config, IMAGENET, 8)
    rates = [learning_rate(config, plan, step) for step in (75_000, 299_999, *range(300_000, plan.steps))]
    assert rates == pytest.approx([0.375, 0.5 / 300_000] + [0] * 1250)
    assert (plan.eval_every, plan.save_every, plan.micro_batch_size) == (10_000, 10_000, 128)


IMAGENET_RECIPES = {  # colour jitter, whether there is lighting noise, and label smoothing
    "imagenet-resnet50-s3": (0, False, 0),
    "imagenet-resnet18": (0, False, 0),
    "imagenet-resnet50": (0.4, True, 0),
    "imagenet-shufflenet": (0.4, False, 0.1),
    "imagenet-mobilenet": (0.4, False, 0.1),
}


@pytest.mark.parametrize("name", IMAGENET_RECIPES)
def test_an_imagenet_recipe_has_torchvisions_validation_and_its_own_noise_and_loss(name):
    jitter, lighting, smoothing = IMAGENET_RECIPES[name]
    write_folders(Path("set"), lambda index: (260 + 40 * index, 330), val=3)
    for label in CLASSES:
        flat(f"set/train/{label}/grey.png", 100)
    config, theirs = (
        load_config(name, "data.source=set"),
        torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms(),
    )
    data = prepare_images(config, open_images(config), torch.device("cpu"), 1, InputDefaults())
    [batch] = data.val.batches([Request(0, np.arange(3))])
    expected = torch.stack([theirs(pil_to_tensor(Image.open(path))) for path in sorted(Path("set/val").glob("*/*"))])
    assert (batch.inputs - expected).abs().max() * min(theirs.std) * 255 < 1.01

    # Of colour jitter, a grey image shows the brightness alone. Only lighting noise gives it a tint.
    [greys] = data.train.batches([Request(0, np.zeros(96, int), uses=np.arange(96))])
    colours = (greys.inputs[..., 0, 0] * torch.tensor(theirs.std) + torch.tensor(theirs.mean)) * 255 / 100
    assert colours.mean(1).std() == pytest.approx(jitter / math.sqrt(3), abs=0.04)
    assert (colours.std(1).max() > 1e-3) == lighting

    logits = torch.randn(3, 3, requires_grad=True)
    loss = torch.nn.functional.cross_entropy(logits, batch.targets, label_smoothing=smoothing)
    task = supervised_task(TaskRequest(config, data, torch.nn.Identity(), batch, logits))
    assert task.losses(logits, batch) == {"loss": loss}


@pytest.mark.parametrize(
    ("name", "data", "output"),
    [("cifar10-nasbench101", "PT_DATA_DIR", "PT_OUTPUT_DIR"), ("imagenet-resnet50-s3", "DATA_URL", "TRAIN_URL")],
)
def test_a_platforms_variables_name_the_data_and_the_folder(name, data, output, pictures, monkeypatch):
    monkeypatch.setenv(data, pictures)
    monkeypatch.setenv(output, "out")
    trainer.fit(name, "model.name=mlp", "data.image_size=8", "train.steps=1", "train.batch_size=4")
    assert summary("out")["classes"] == list(CLASSES)


def test_the_nasbench_recipe_holds_out_a_fifth_shifts_its_images_and_clips_at_5(pictures):
    model, seen = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, 3)), []
    model[1].weight.register_hook(lambda gradient: 1e6 * gradient)
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]) if module.training else None)
    start = model[1].weight.detach().clone()
    settings = [f"data.source={pictures}", "train.steps=1", "train.batch_size=64", "data.image_size=12", "optim.lr=1"]
    done = trainer.fit("cifar10-nasbench101", settings, "model.name=mlp", "optim.weight_decay=0", model=model).summary
    assert (done["train_samples"], done["val_samples"]) == (78, 18)
    assert (model[1].weight - start).norm().item() == pytest.approx(5, rel=1e-3)
    black_rows = (seen[0] == seen[0].amin((0, 2, 3), keepdim=True)).all(1).all(2).sum(1)
    assert set(black_rows.tolist()) == set(range(5))


def test_the_lr_can_follow_a_changed_batch():
    config = load_config("imagenet-resnet18", "optim.lr_batch_size=256", "train.batch_size=1024")
    plan = make_plan(config, IMAGENET, 8)
    assert [learning_rate(config, plan, epoch * plan.steps_per_epoch) for epoch in (0, 30)] == pytest.approx(
        [0.4, 0.04]
    )


def test_the_two_mnist_models(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (130, 28, 28), dtype=np.uint8)
    for split in ("train", "test"):
        labels = np.arange(130, dtype=np.uint8) % 10
        write_netcdf(f"mnist_{split}_images.nc", "NETCDF3_64BIT_DATA", images=images, labels=labels)
    result = trainer.fit("mnist-mlp", "data.source=.")
    layers = [layer for layer in result.model if not isinstance(layer, torch.nn.Flatten | torch.nn.Identity)]
    linear, relu = torch.nn.Linear, torch.nn.ReLU()
    expected = [linear(784, 128), relu, torch.nn.Dropout(0.2), linear(128, 128), relu, linear(128, 10, bias=False)]
    assert list(map(repr, layers)) == list(map(repr, expected))
    assert (result.config.data.mean, result.config.data.std) == ((0.1307,), (0.3081,))

    from torchvision.models import resnet18

    theirs = resnet18(num_classes=10)
    theirs.conv1 = torch.nn.Conv2d(1, 64, 3, 1, 1, bias=False)
    assert repr(build_model(load_config("mnist-resnet18").model, 10, (1, 28, 28), tmp_path)) == repr(theirs)
