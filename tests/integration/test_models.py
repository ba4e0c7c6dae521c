import json
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors import safe_open

import trainer
from support.runs import config_for, difference, succeed, weights
from trainer import UserError
from trainer.backend.hardware import choose_precision
from trainer.config.schema import ModelConfig
from trainer.models.probe import Trial, probe_model
from trainer.vision.models import build_model

SHORT = ["train.steps=2", "train.batch_size=8"]


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenet_v3_small", "squeezenet1_1", "googlenet", "vit_b_32", "mlp", "convnet"]
)
def test_models_take_the_channels_and_classes_of_the_data(name):
    assert build_model(ModelConfig(name=name), 7, (1, 64, 64), None)(torch.zeros(2, 1, 64, 64)).shape == (2, 7)


def test_the_saved_file_loads_into_the_plain_torchvision_model(pictures):
    result = trainer.fit(f"data.source={pictures}", "model.name=resnet18", "backend/zero3", *SHORT)
    plain = torchvision.models.resnet18(num_classes=3)
    plain.load_state_dict(weights(result.dir))
    images = torch.randn(2, 3, 12, 12)
    assert torch.equal(plain.eval()(images), result.model.cpu()(images))
    with safe_open(Path(result.dir) / "model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["classes"]) == ["ant", "bee", "cow"]
        assert json.loads(file.metadata()["preprocessing"])["mean"] == list(result.config.data.mean)


def test_pretrained_weights_keep_their_preprocessing_and_get_a_new_head(pictures, tmp_path, monkeypatch):
    published = torchvision.models.squeezenet1_1().state_dict()
    cached = tmp_path / "hub/checkpoints" / Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name
    cached.parent.mkdir(parents=True)
    torch.save(published, cached)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    result = trainer.fit(
        f"data.source={pictures}", "model.name=squeezenet1_1", "model.pretrained=true", "optim.lr=0", *SHORT
    )
    assert (result.config.data.image_size, result.config.data.mean) == (224, (0.485, 0.456, 0.406))
    assert torch.equal(weights(result.dir)["features.0.weight"], published["features.0.weight"])
    assert len(weights(result.dir)["classifier.1.weight"]) == 3
    grey = trainer.fit(result.config, "data.channels=1", "data.mean=auto", "data.std=auto", "run.dir=grey")
    assert torch.allclose(weights(grey.dir)["features.0.weight"], published["features.0.weight"].sum(1, keepdim=True))


def test_a_factory_in_the_working_folder_gets_what_it_accepts():
    Path("own.py").write_text(
        "from torch import nn\n"
        "def make(num_classes, width):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, num_classes))\n"
    )
    succeed("train", "digits", "model.name=own:make", "model.args.width=5", "train.steps=1", "run.dir=run")
    assert weights("run")["2.weight"].shape == (10, 5)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_model_that_flattens_with_view_trains(pictures, channels):
    settings = [config_for(pictures), "model.name=support.nets:Viewing", f"data.channels={channels}"]
    assert (
        difference(trainer.fit(settings).dir, trainer.fit(settings, "backend.channels_last=false", "run.dir=plain").dir)
        == 0
    )
    with pytest.raises(UserError, match=r"(?s)in forward.*backend\.channels_last"):
        trainer.fit(settings, "backend.channels_last=true", "run.dir=forced")


def test_grey_images_get_the_same_dropout_under_zero(pictures):
    settings = [config_for(pictures), "data.channels=1"]
    assert difference(trainer.fit(settings).dir, trainer.fit(settings, "backend/zero2", "run.dir=zero").dir) < 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.name=resnet81"], r"Did you mean resnet\d+"),
        (["model.name=alexnet"], r"fails on inputs of shape \[2, 3, 12, 12\]"),
        (["model.name=vit_b_16"], "Check model.args and data.image_size"),
        (["model.name=mlp", "model.args.hiden=[3]"], "'hiden'. It takes .*hidden"),
        (["model.name=mlp", "model.args.hidden=3"], "does not fit mlp"),
        (["model.name=mlp", "model.pretrained=true"], "no pretrained weights"),
        (["model.name=absent:make"], "no module absent"),
        (["model.name=my/nets.py:make"], "name a module"),
        (["model.name=support.nets:Nett"], "Did you mean Net"),
        (["model.name=support.nets:not_a_module"], "returned a str"),
        (["model.name=support.nets:two_logits"], "each of the 3 classes"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_anything_is_written(pictures, overrides, message):
    with pytest.raises(UserError, match=message):
        trainer.fit(f"data.source={pictures}", "run.dir=run", *SHORT, *overrides)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("name", "size", "batch", "pays"),
    [
        *[("resnet18", 64, 8, True), ("convnet", 8, 16, False), ("mobilenet_v3_small", 64, 64, False)],
        ("mobilenet_v3_small", 128, 256, False),
        *[("mobilenet_v2", 128, 32, True), ("mobilenet_v2", 32, 32, False), ("shufflenet_v2_x1_0", 128, 256, False)],
    ],
)
@pytest.mark.parametrize("has_it", [True, False])
def test_auto_takes_bf16_only_where_it_pays_on_hardware_that_has_it(name, size, batch, pays, has_it, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_it)
    probe = probe_model(
        Trial(build_model(ModelConfig(name=name), 10, (3, size, size), None), torch.zeros(2, 3, size, size)), "auto"
    )
    expected = "bf16" if pays and has_it else "fp32"
    assert choose_precision("auto", torch.device("cpu"), probe, batch) == expected
    resumed = choose_precision("auto", torch.device("cpu"), probe, batch, began_in_fp32=True)
    assert resumed == ("fp32" if name == "mobilenet_v2" else expected)
