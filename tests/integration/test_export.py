"""Exports, loaded by their runtimes with none of the trainer's code."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import trainer
from support.images import write_folders
from support.runs import ROOT, answer, config_for, fit_all, in_this_process, summary, weights
from trainer.export import onnx_file
from trainer.export.writing import calibration, in_float, write_file
from trainer.inference.settings import eval_settings


@pytest.fixture(scope="module")
def run(tmp_path_factory, pictures):
    return fit_all(2, tmp_path_factory.mktemp("export"), config_for(pictures), {"run": ["backend/zero3"]})["run"]


@pytest.fixture(scope="module")
def qat(tmp_path_factory, pictures):
    settings = ["model.name=convnet", "model.args.widths=[8,16]", "quantize.mode=qat"]
    return Path(trainer.fit(config_for(pictures), settings, f"run.dir={tmp_path_factory.mktemp('qat')}").dir)


def by_hand(metadata, folder):
    classes, described = json.loads(metadata["classes"]), json.loads(metadata["preprocessing"])
    files = sorted(Path(folder).glob("*/*"))
    pixels = (np.stack([Image.open(file) for file in files]) / 255 - described["mean"]) / described["std"]
    return pixels.transpose(0, 3, 1, 2).astype(np.float32), torch.tensor([classes.index(f.parent.name) for f in files])


def check_score(logits, labels, run):
    assert (logits.argmax(1) == labels).double().mean() == pytest.approx(summary(run)["val_top1"])
    assert torch.nn.functional.cross_entropy(logits, labels).item() == pytest.approx(summary(run)["val_loss"], abs=1e-5)


def test_onnx_runtime_alone_gives_the_logged_score_of_a_zero3_run(run, pictures):
    status, printed, _ = in_this_process("export", run, "--format", "onnx", "--out", "new/model.onnx")
    assert status == 0 and re.search(rf"onnx float +{summary(run)['val_top1']:.2%}", printed)
    assert (
        list(Path("new").iterdir()) == [Path("new/model.onnx")]
        and str(ROOT).encode() not in Path("new/model.onnx").read_bytes()
    )
    session = onnxruntime.InferenceSession("new/model.onnx")
    images, labels = by_hand(session.get_modelmeta().custom_metadata_map, f"{pictures}/val")
    parts = [session.run(["logits"], {"images": part})[0] for part in np.split(images, [1, 6])]
    check_score(torch.from_numpy(np.concatenate(parts)), labels, run)
    found = answer("eval", "new/model.onnx", f"data.source={pictures}")
    assert found["val_loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-5)


def test_torch_alone_does_too(run, pictures):
    answer("export", run, "--out", "model.pt2", "--json")
    extra = {"portable-trainer.json": ""}
    module = torch.export.load("model.pt2", extra_files=extra).module()
    images, labels = by_hand(json.loads(extra["portable-trainer.json"]), f"{pictures}/val")
    check_score(torch.cat([module(part) for part in torch.from_numpy(images).split([1, 22])]), labels, run)
    Path("model.pt2").rename("unnamed")
    assert trainer.load("unnamed").classes == ["ant", "bee", "cow"]


def learnt_scales(run):
    low, high = (weights(run)[f"int8_ranges.{end}"].numpy() for end in ("low", "high"))
    return np.where(low < 0, np.maximum(-low, high) / 127, high / 255)


@pytest.mark.slow
def test_int8_onnx_has_the_learnt_ranges_and_the_simulated_scores(qat, pictures):
    row = answer("export", qat, "--int8", "--out", "model.onnx", "--json")["models"][-1]
    assert (row["int8_convolutions"], row["convolutions"]) == (2, 2)
    graph = onnx.load("model.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = [constants[node.input[1]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert all(np.isclose(scales, scale).any() for scale in learnt_scales(qat))
    assert {value.dtype for value in constants.values() if value.ndim > 1} == {np.dtype(np.int8)}
    assert row["val_loss"] == pytest.approx(summary(qat)["val_loss"], abs=2e-3)
    with pytest.raises(trainer.UserError, match="for inference alone"):
        trainer.fit(config_for(pictures), "model.weights=model.onnx")


def test_int8_pt2_has_them_too(qat):
    row = answer("export", qat, "--int8", "--out", "model.pt2", "--json")["models"][-1]
    program = torch.export.load("model.pt2")
    scales = [node.args[1] for node in program.graph.nodes if ".quantize_per_tensor" in str(node.target)]
    assert len(scales) >= 3 and all(np.isclose(learnt_scales(qat), scale).any() for scale in scales)
    assert {value.dtype for value in program.state_dict.values() if value.ndim > 1} == {torch.int8}
    assert row["val_loss"] == pytest.approx(summary(qat)["val_loss"], abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "convolutions"), [("resnet18", 20), ("mobilenet_v2", 52), ("shufflenet_v2_x1_0", 56)])
def test_every_convolution_of_the_recipes_models_runs_in_int8(pictures, name, convolutions):
    settings = [f"model.name={name}", "data.image_size=32", "quantize.mode=qat", "train.steps=2", "optim.lr=1e-3"]
    trainer.fit(config_for(pictures), settings, "run.dir=run")
    asked = eval_settings("run", [], "last")
    plain = in_float(asked)  # the command would also export and time the float model, for twice as long
    write_file(asked, plain, "onnx", Path("model.onnx"), calibration(asked, plain))
    assert onnx_file.convolutions(Path("model.onnx")) == (convolutions, convolutions)
    assert Path("model.onnx").stat().st_size < Path("run/model.safetensors").stat().st_size / 3
    row = answer("eval", "model.onnx", f"data.source={pictures}")
    assert row["val_loss"] == pytest.approx(summary("run")["val_loss"], abs=0.05)


@pytest.mark.parametrize(
    ("model", "status", "message"), [("Drifting", 1, "scores differ"), ("Branching", 2, "cannot be exported")]
)
def test_a_wrong_export_fails_and_leaves_the_earlier_file(run, model, status, message):
    earlier = Path(shutil.copy(ROOT / "tests/stored/export-v1.pt2", "model.pt2")).read_bytes()
    found, _, errors = in_this_process("export", run, f"model.name=support.nets:{model}", "--out", "model.pt2")
    assert found == status and message in errors
    assert list(Path().iterdir()) == [Path("model.pt2")] and Path("model.pt2").read_bytes() == earlier


@pytest.mark.parametrize("name", ["cut.onnx", "cut.pt2"])
def test_a_damaged_export_is_named(name):
    Path(name).write_bytes(b"\x08\x0a\x12")
    with pytest.raises(trainer.UserError, match=f"{name} is damaged"):
        trainer.load(name)


@pytest.mark.slow
def test_the_tutorial(monkeypatch):
    """Its commands as they stand, on small pictures and without the download."""
    text = (ROOT / "docs/tutorial.md").read_text()
    write_folders(Path(), lambda index: (40 + index % 9, 50), photos=60)
    shutil.copytree("photos/bee", "new-photos")
    smaller = {"MODEL__PRETRAINED": "false", "MODEL__ARGS__DEPTH": "1", "DATA__IMAGE_SIZE": "32", "TRAIN__EPOCHS": "6"}
    for key, value in smaller.items():
        monkeypatch.setenv(f"TRAINER__{key}", value)
    commands = re.findall(r"^trainer (.+)", text.replace("\\\n", ""), re.MULTILINE)
    for words in commands:
        with monkeypatch.context() as patch:
            if not words.startswith("train"):
                for key in [key for key in os.environ if key.startswith("TRAINER__")]:
                    patch.delenv(key)
            status, output, errors = in_this_process(*shlex.split(words, comments=True))
        assert status == 0, errors
        if words.startswith("export"):
            assert "1 of 1 convolutions run in int8" in output
    assert len(commands) >= 6
    shutil.copy(next(Path("new-photos").iterdir()), "photo.jpg")
    [script], found = re.findall(r"```python\n(.+?)```", text, re.DOTALL), {}
    exec(script, found)
    assert found["label"] == trainer.load("photos.onnx").predict("photo.jpg")[0].label


@pytest.mark.parametrize("more", [["augment.preset=none", "data.channels=1"], ["augment.preset=imagenet"]], ids=str)
def test_the_tutorials_onnx_example_gives_the_trainers_scores(pictures, more):
    result = trainer.fit(config_for(pictures), "train.steps=2", "data.image_size=10", more)
    assert in_this_process("export", result.dir, "--out=photos.onnx")[0] == 0
    Image.open(f"{pictures}/val/ant/000.png").resize((30, 20)).save("photo.jpg")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if "onnxruntime" in block), names := {})
    classifier = trainer.load(result.dir)
    expected = classifier(classifier.preprocess("photo.jpg")[None])
    assert names["logits"] == pytest.approx(expected.numpy(), abs=1e-2)
