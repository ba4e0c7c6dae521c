"""timm's models, pretrained weights, stems, freezing, the backbone's rate, and distillation."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional

import trainer
from support.formats import open_images
from support.images import write_folders
from support.nets import Net
from support.runs import config_for, difference, fit_all, weights
from trainer import UserError, load_config
from trainer.config.images import AugmentConfig
from trainer.config.schema import ModelConfig
from trainer.data import Request
from trainer.distributed.world import alone
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import resolve_run
from trainer.vision.models import build_model, input_defaults
from trainer.vision.module import prepare_images
from trainer.vision.transforms.policy import Policy

ONE_STEP = ["train.steps=1", "train.micro_batch_size=16", "schedule.warmup_steps=0", "optim.weight_decay=0"]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A small timm model in the hub's layout, with preprocessing unlike ImageNet's."""
    folder, model = tmp_path_factory.mktemp("published"), timm.create_model("test_resnet")
    inputs = {"input_size": [3, 40, 40], "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7], "crop_pct": 0.9}
    described = (
        {k: v for k, v in model.pretrained_cfg.items() if "hub" not in k} | inputs | {"interpolation": "bicubic"}
    )
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": described}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def test_pretrained_weights_bring_timms_own_preprocessing(published, tmp_path):
    write_folders(tmp_path / "set", lambda index: (150 + 9 * index, 200 - 7 * index), train=3, val=3)
    config = load_config("finetune", "data.source=set", f"model.name=timm/local-dir:{published}")
    data = prepare_images(config, open_images(config), torch.device("cpu"), 1, input_defaults(config.model))
    [(inputs, _)] = data.val.batches([Request(0, torch.arange(3).numpy())])
    theirs = timm.data.create_transform(
        **timm.data.resolve_model_data_config(timm.create_model(f"local-dir:{published}"))
    )
    expected = torch.stack([theirs(Image.open(path)) for path in sorted(Path("set/val").glob("*/*"))])
    assert (inputs - expected).abs().max() * 0.5 * 255 < 1.01


def test_a_frozen_backbone_keeps_its_weights_and_statistics(published, pictures):
    settings = [f"data.source={pictures}", f"model.name=timm/local-dir:{published}", "train.steps=2"]
    start = weights(published)
    trained = weights(trainer.fit("finetune", settings, "model.freeze=backbone").dir)
    assert trained["fc.weight"].shape[0] == 3
    assert [name for name in start if not torch.equal(start[name], trained[name])] == ["fc.bias", "fc.weight"]
    trained = weights(trainer.fit("finetune", settings, "model.freeze=[conv1,bn1,'layer[12]']").dir)
    kept = {name.split(".")[0] for name in start if torch.equal(start[name], trained[name])}
    assert kept == {"conv1", "bn1", "layer1", "layer2"}


def test_finetune_follows_the_length_and_the_size_of_the_weights(published, pictures, tmp_path):
    larger = shutil.copytree(published, tmp_path / "larger")
    save_file({name: 4 * value for name, value in weights(published).items()}, larger / "model.safetensors")

    def resolved(folder, length):
        config = load_config("finetune", f"data.source={pictures}", f"model.name=timm/local-dir:{folder}", length)
        return resolve_run(config, UserObjects(), alone())

    short, long = resolved(published, "train.epochs=5"), resolved(published, "train.steps=480")
    assert short.config.optim.backbone_lr == pytest.approx(2 * long.config.optim.backbone_lr, rel=0.1)
    scaled = resolved(larger, "train.epochs=5").config.optim.backbone_lr
    assert scaled == pytest.approx(4 * short.config.optim.backbone_lr, rel=0.1)
    assert (short.config.augment.policy_share, long.config.augment.policy_share) == (0, 1)
    assert (short.plan.warmup_steps, long.plan.warmup_steps) == (6, 96)
    assert 0 < short.model.fc.weight.abs().max() < 1e-3
    assert load_config("finetune", "augment.policy=randaugment").augment.policy_share is None


def test_a_finetune_run_that_grows_keeps_what_its_first_length_chose(published, pictures):
    settings = "finetune", f"data.source={pictures}", f"model.name=timm/local-dir:{published}", "run.dir=run"
    first, grown = (trainer.fit(settings, f"train.epochs={epochs}") for epochs in (1, 6))
    assert grown.summary["steps"] == 36
    assert (grown.config.optim, grown.config.augment) == (first.config.optim, first.config.augment)


def test_a_share_of_the_images_gets_the_policy():
    images = torch.randint(0, 256, (400, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def changed(share):
        policy = Policy(AugmentConfig(policy="trivialaugment", policy_share=share), 0)
        return (policy(images, 0, np.arange(400)) != images).flatten(1).any(1).float().mean().item()

    assert changed(0.25) == pytest.approx(changed(None) / 4, abs=0.06)


def test_the_backbone_has_a_lr_of_its_own(pictures):
    start, even, slowed = (
        weights(trainer.fit(config_for(pictures), ONE_STEP, lr).dir)
        for lr in ("optim.lr=0", "optim.lr=0.1", "optim.backbone_lr=0.025")
    )
    for name, _ in Net().named_parameters():
        share = 1 if name.startswith("head.3") else 0.25
        assert torch.allclose(slowed[name] - start[name], share * (even[name] - start[name]), atol=2e-7), name


@pytest.mark.parametrize(
    ("name", "stem", "shrinks_by"),
    [
        ("resnet18", None, 4),
        ("resnet18", "small", 1),
        ("resnet18", "small-pooled", 2),
        ("timm/resnet10t", "small", 1),
        ("shufflenet_v2_x0_5", "small", 1),
    ],
)
def test_a_small_stem_keeps_the_resolution(name, stem, shrinks_by):
    model, seen = build_model(ModelConfig(name=name, stem=stem), 7, (5, 32, 32), Path()), []
    body = getattr(model, "layer1", None) or model.stage2
    body.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[-1]))
    assert model(torch.randn(2, 5, 32, 32)).shape == (2, 7) and seen == [32 // shrinks_by]


def test_a_transformer_is_fitted_to_the_image_and_its_tokens_do_not_decay(pictures):
    model = {"model": {"name": "timm/vit_tiny_patch16_224", "args": {"depth": 1, "patch_size": 4}}}
    base = [config_for(pictures), model, ONE_STEP, "data.channels=1"]
    plain, decayed = (weights(trainer.fit(base, f"optim.weight_decay={decay}").dir) for decay in (0, 1))
    assert plain["pos_embed"].shape == (1, 10, 192) and plain["patch_embed.proj.weight"].shape[1] == 1
    unchanged = {name for name in plain if torch.equal(plain[name], decayed[name])}
    assert unchanged == {"pos_embed", "cls_token"} | {name for name in plain if plain[name].ndim == 1}


@pytest.fixture(scope="module")
def teacher(pictures, tmp_path_factory):
    """Trained on other inputs than the student's: larger, in BGR, and on the scale of 255."""
    inputs = [
        "data.channel_order=bgr",
        "data.scale=255",
        "data.mean=[100,110,120]",
        "data.std=50",
        "data.image_size=16",
    ]
    return trainer.fit(config_for(pictures), "model.name=convnet", inputs, f"run.dir={tmp_path_factory.mktemp('t')}")


def test_a_distilled_step_is_hintons_loss_with_the_teachers_own_preprocessing(teacher, pictures):
    from torchvision import datasets, transforms

    images, labels = torch.utils.data.default_collate(
        list(datasets.ImageFolder(f"{pictures}/train", transforms.ToTensor()))
    )
    student = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, 3))
    enlarged = functional.interpolate(images, 16, mode="bilinear", antialias=True).flip(1) * 255
    taught = (teacher.model((enlarged - torch.tensor([100, 110, 120]).view(3, 1, 1)) / 50) / 3).softmax(1).detach()
    logits = student((images - 0.5) / 0.25)
    soft = (taught * (taught.log() - (logits / 3).log_softmax(1))).sum(1).mean()
    loss = 0.3 * functional.cross_entropy(logits, labels) + 0.7 * 9 * soft
    expected = student[1].weight - 0.1 * torch.autograd.grad(loss, student[1].weight)[0]

    distill = {"distill": {"weights": teacher.dir, "alpha": 0.7, "temperature": 3}}
    settings = [f"data.source={pictures}", "data.mean=0.5", "data.std=0.25", "train.batch_size=96", ONE_STEP]
    result = trainer.fit(distill, settings, "backend.precision=fp32", model=student)
    assert result.summary["train_loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert torch.allclose(student[1].weight, expected, atol=1e-5)


@pytest.mark.parametrize("options", [{"weight": torch.tensor([1.0, 5.0, 0.2])}, {"ignore_index": 0}])
def test_distillation_with_a_counted_loss_does_not_depend_on_the_micro_batch(teacher, pictures, options):
    def step(size):
        torch.manual_seed(0)
        student = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, 3))
        settings = [f"data.source={pictures}", f"distill.weights={teacher.dir}", "train.batch_size=16", ONE_STEP]
        settings += [f"train.micro_batch_size={size}", "backend.precision=fp32", f"run.dir=by-{size}"]
        result = trainer.fit(settings, model=student, loss=torch.nn.CrossEntropyLoss(**options))
        return student[1].weight, result.summary["train_loss"]

    (whole, loss), (pieces, loss_of_pieces) = step(16), step(1)
    assert torch.allclose(whole, pieces, atol=1e-6) and loss == pytest.approx(loss_of_pieces, abs=1e-5)


def test_distillation_and_freezing_keep_the_promise(teacher, published, pictures, tmp_path):
    base = [config_for(pictures), "train.steps=4", "optim.backbone_lr=0.02", "model.freeze=[features.0,features.1]"]
    cases = {"run": [f"distill.weights={teacher.dir}/best", "augment.mixup=1"]}
    alone, [two] = fit_all(1, tmp_path, base, cases), fit_all(2, tmp_path, [base, "backend/zero3"], cases).values()
    assert difference(alone["run"], two) < 1e-5


def test_a_teacher_that_cannot_be_trusted_or_does_not_fit(teacher, pictures, tmp_path):
    own = trainer.fit(config_for(pictures), ONE_STEP).dir
    save_file(weights(own), "bare.safetensors")
    write_folders(tmp_path / "other", train=24)
    Path("other/train/cow").rename("other/train/wasp")
    for overrides, message in [
        ([f"distill.weights={own}"], "built by support.nets:Net. If you trust it"),
        (["distill.weights=bare.safetensors"], "does not say which model"),
        (["distill.weights=bare.safetensors", "distill.model=convnet"], "has no fitting weights for"),
        ([f"distill.weights={teacher.dir}", "data.source=other"], "does not know the classes wasp"),
        (["distill.model=resnet18"], "scores 1000 classes, and the data has 3"),
        (["distill.temperature=4"], "there is no teacher"),
    ]:
        with pytest.raises(UserError, match=message):
            trainer.fit(config_for(pictures), overrides)
    named = [ONE_STEP, "distill.weights=bare.safetensors", "distill.model=support.nets:Net", "run.dir=run"]
    assert trainer.fit(config_for(pictures), named).summary["steps"] == 1
    save_file(Net().state_dict(), "bare.safetensors")
    with pytest.raises(UserError, match="the teacher has other weights"):
        trainer.fit(config_for(pictures), named, "train.steps=2")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.name=timm/resnet19"], "Did you mean resnet18"),
        (["model.name=timm/resnet18.a9_in1k"], "It has resnet18.a1_in1k"),
        (["model.name=timm/test_vit", "model.stem=small", "data.image_size=32"], "not with patches"),
        (["model.freeze=[featurs]"], "matches nothing. The model has features, head"),
        (["model.freeze='*'"], "no parameter to train"),
    ],
)
def test_models_that_cannot_be_built_as_asked(pictures, overrides, message):
    with pytest.raises(UserError, match=message):
        trainer.fit(config_for(pictures), overrides)
