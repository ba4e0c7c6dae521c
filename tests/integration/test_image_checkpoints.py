"""The image classifiers of transformers: their processors, training, and the export for `from_pretrained`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import trainer
from support.images import CLASSES, write_table_set
from support.runs import answer, difference, in_this_process, succeed, weights
from trainer import UserError
from trainer.engine.recipe import with_recipe
from trainer.vision.models.processors import measured, processor_for
from trainer.vision.preprocessing import Preprocessing, resized

PROCESSORS = {
    "ConvNext": {"size": {"shortest_edge": 224}, "crop_pct": 0.875, "resample": 3},
    "ViT": {"size": {"height": 32, "width": 48}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]},
    "DeiT": {},
    "CLIP": {},
    "EfficientNet": {},
    "MobileViT": {"size": {"shortest_edge": 288}, "resample": 2},
}


def photo():
    noise = np.random.default_rng(0).integers(0, 256, (20, 27, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((433, 318), Image.Resampling.BICUBIC)


@pytest.mark.parametrize("family", PROCESSORS)
def test_a_processor_is_measured_and_written_again_with_its_own_pixels(family):
    theirs = getattr(transformers, f"{family}ImageProcessor")(**PROCESSORS[family])
    ours = Preprocessing(**measured(theirs).preprocessing())
    expected = theirs(photo(), return_tensors="pt")["pixel_values"]
    found = ours.batch(resized(photo(), [ours]), torch.device("cpu"))
    again = processor_for(ours)(photo(), return_tensors="pt")["pixel_values"]
    assert (again - expected).abs().max() < 1e-3
    assert (found - expected).abs().mean() * min(ours.std) * 255 < 2.5  # a crop may lie half a pixel apart


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root, labels = tmp_path_factory.mktemp("checkpoints"), {"id2label": dict(enumerate(["cow", "ant", "bee", "elk"]))}
    torch.manual_seed(0)
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], **labels)
    transformers.ResNetForImageClassification(resnet).save_pretrained(root / "resnet")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8).save_pretrained(root / "resnet")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=4, **sizes)).save_pretrained(root / "vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(root / "vit")
    return root


def by_transformers(folder, paths):
    model = transformers.AutoModelForImageClassification.from_pretrained(folder)
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(list(map(Image.open, paths)), return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits, model.config


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_a_checkpoint_trains_by_its_name_alone_and_its_export_agrees_without_it(name, checkpoints, pictures):
    base = shutil.copytree(checkpoints / name, "models/base")
    result = trainer.fit(f"model.name={base}", f"data.source={pictures}", "train.steps=3", "run.dir=run")
    assert (result.config.optim.name, result.config.data.image_size) == ("adamw", 16)
    start, trained = transformers.AutoModel.from_pretrained(base).state_dict(), result.model.base_model.state_dict()
    first = next(key for key in trained if key.endswith(("convolution.weight", "projection.weight")))
    assert 0 < (start[first] - trained[first]).abs().max() < 0.01
    shutil.rmtree("models")

    answer("export", "run", "--format", "hf", "--out", "tuned", "--json")
    paths = sorted(Path(pictures, "val").glob("*/*"))
    logits, config = by_transformers("tuned", paths)
    assert list(config.id2label.values()) == list(CLASSES)
    for location in ("run", "tuned"):
        found = trainer.load(location).predict(paths)
        assert [one.label for one in found] == [CLASSES[index] for index in logits.argmax(1)]
        assert np.allclose([one.probability for one in found], logits.softmax(1).amax(1), atol=1e-3)


@pytest.mark.parametrize(
    ("layer", "pretrained"),
    [("augment.mixup=0.2", True), ("optim.name=sgd", True), ("data.modality=images", True), ("scratch", False)],
)
def test_a_checkpoint_keeps_its_weights_unless_told_otherwise(layer, pretrained, checkpoints):
    config = with_recipe(layer, f"model.name={checkpoints / 'resnet'}")
    assert config.model.pretrained == pretrained
    assert config.data.modality != "text"


def test_an_exported_regression_gives_values_in_their_own_units(checkpoints):
    write_table_set(Path("set"), "regression", 24)
    settings = f"model.name={checkpoints / 'resnet'}", "data.source=set/train.csv", "task.kind=regression"
    trainer.fit("finetune", settings, "train.steps=2", "run.dir=run")
    answer("export", "run", "--format", "hf", "--out", "tuned", "--json")
    values, config = by_transformers("tuned", sorted(Path("set/train_images").iterdir()))
    assert config.problem_type == "regression"
    assert 5000 < values.mean() < 8000


@pytest.mark.slow
def test_an_export_in_a_new_process_prints_only_its_result(checkpoints, pictures, monkeypatch):
    trainer.fit(f"model.name={checkpoints / 'resnet'}", f"data.source={pictures}", "train.steps=1", "run.dir=run")
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    done = succeed("export", "run", "--format=hf", "--out=tuned", "--json", program=[sys.executable, "-m", "trainer"])
    assert json.loads(done.stdout)["folder"] == "tuned"


def test_a_published_head_is_scored_by_the_names_of_its_classes(checkpoints, pictures):
    paths = sorted(Path(pictures, "val").glob("*/*"))
    logits, config = by_transformers(checkpoints / "resnet", paths)
    right = [config.id2label[int(row.argmax())] == path.parent.name for row, path in zip(logits, paths, strict=True)]
    found = answer("eval", checkpoints / "resnet", f"data.source={pictures}")
    assert found["val_top1"] == pytest.approx(np.mean(right))


def test_a_backbone_that_would_lose_weights_is_refused(checkpoints, pictures):
    settings = f"model.name={checkpoints / 'vit'}", f"data.source={pictures}"
    with pytest.raises(UserError, match=r"no fitting weights for .*position_embeddings"):
        trainer.fit(settings, "data.image_size=32", "model.args.image_size=32")
    with pytest.raises(UserError, match="Did you mean patch_size"):
        trainer.fit(settings, "model.args.patchsize=2")
    status, _, errors = in_this_process("train", *settings, "data.image_size=32")
    assert status == 2
    assert "image size" in errors


@pytest.mark.slow
def test_a_checkpoint_gives_the_same_run_when_it_is_sharded(checkpoints, pictures):
    settings = f"model.name={checkpoints / 'vit'}", f"data.source={pictures}", "train.steps=3", "backend/exact"
    trainer.fit(settings, "run.dir=one")
    trainer.fit(settings, "run.dir=two", "backend/fsdp", "backend.processes=2")
    assert difference(weights("one"), weights("two")) == 0
