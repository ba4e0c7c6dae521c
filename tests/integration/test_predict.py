import csv
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import trainer
from support.images import write_folders
from support.runs import config_for, in_this_process, succeed
from trainer.tasks.answer_table import as_cell

NAMES = {"ant": "=SUM(A1)", "bee": 'say "hi", <b>', "cow": "-7"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = write_folders(tmp_path_factory.mktemp("photos"), lambda index: (20 + index % 7, 31), train=48, val=9)
    for folder in list(root.glob("*/*")):
        folder.rename(folder.with_name(NAMES[folder.name]))
    return root


@pytest.fixture(scope="module")
def result(photos):
    settings = ["augment.preset=imagenet", "data.image_size=14", "data.channel_order=bgr", f"run.dir={photos}-run"]
    return trainer.fit(config_for(str(photos)), settings)


def table(*words):
    status, output, errors = in_this_process("predict", *words)
    assert status == 0, errors
    return list(csv.DictReader(io.StringIO(output)))


def test_probabilities_are_those_of_torchvisions_preprocessing(result, photos):
    files, data = sorted(map(str, photos.glob("val/*/*"))), result.config.data
    steps = v2.Compose([v2.ToImage(), v2.Resize(16), v2.CenterCrop(14), v2.ToDtype(torch.float32, scale=True)])
    inputs = v2.Normalize(data.mean, data.std)(torch.stack([steps(Image.open(file)) for file in files]).flip(1))
    expected = result.model(inputs).softmax(1)

    found = json.loads(in_this_process("predict", result.dir, photos / "val", "--top-k=9", "--format=json")[1])
    assert [one["path"] for one in found] == files
    for one, row in zip(found, expected.tolist(), strict=True):
        assert {top["label"]: top["probability"] for top in one["top"]} == pytest.approx(
            dict(zip(result.summary["classes"], row, strict=True)), abs=1e-4
        )
        assert one["probability"] == max(top["probability"] for top in one["top"])


def test_files_folders_and_patterns_and_a_bad_image_among_them(result, photos):
    first, second = sorted(photos.glob("val/*/*"))[:2]
    Path("in/deep").mkdir(parents=True)
    for name, source in {"in/a.png": first, "in/deep/c.png": second, "=b.png": second, "[x].png": first}.items():
        shutil.copy(source, name)
    Path("in/broken.png").write_bytes(first.read_bytes()[:60])
    Path("in/notes.txt").write_text("no image")
    words = [result.dir, "in", "=b.png", "[x].png", "in/**/c.*", "--batch-size=2"]
    assert [row["path"] for row in table(*words, "--no-strict")] == [
        "in/a.png",
        "in/deep/c.png",
        "./=b.png",
        "[x].png",
        "in/deep/c.png",
    ]
    status, output, errors = in_this_process("predict", *words, "--strict", "--format=json")
    assert status == 2 and "Cannot read in/broken.png" in errors
    assert ["error" in one for one in json.loads(output)] == [False, True, False, False, False, False]
    for wrong, message in (("in/*.jpg", "matches nothing"), ("in/broken.png", "1 of 1 images")):
        status, _, errors = in_this_process("predict", result.dir, wrong)
        assert status == 2 and message in errors


def test_no_cell_is_a_formula(result, photos):
    rows = table(result.dir, sorted(photos.glob("val/-7/*"))[0], "--top-k=3")
    assert list(rows[0]) == ["path", "label", "probability"]
    assert {row["label"] for row in rows} == {"'=SUM(A1)", 'say "hi", <b>', "-7"}
    texts = ["+a", "@a", " =a", "-1+1", "a;=b", "\ta", "a-b"]
    assert list(map(as_cell, texts)) == ["'+a", "'@a", "' =a", "'-1+1", "a;'=b", "'\ta", "a-b"]


def test_python_takes_any_kind_of_image_and_streams(result, photos):
    classifier, file = trainer.load(result), next(photos.glob("val/*/*"))
    kinds = [file, str(file), file.read_bytes(), Image.open(file), np.asarray(Image.open(file))]
    first, *others = classifier.predict(kinds, top_k=2, batch_size=1)
    assert [other.top for other in others] == [first.top] * 4 and len(first.top) == 2
    assert classifier(classifier.preprocess(file)[None]).softmax(1).max().item() == pytest.approx(first.probability)
    taken = []
    next(classifier.stream((taken.append(file) or file for _ in range(1000)), batch_size=4))
    assert len(taken) == 8


def test_loading_needs_neither_deepspeed_nor_a_process_group(result, photos):
    script = f"""if True:
        import sys, torch, trainer
        print(len(trainer.load({result.dir!r}).predict({str(photos / "val")!r})), torch.distributed.is_initialized())
        print(sorted({{"deepspeed", "accelerate", "wandb"}} & sys.modules.keys()))
    """
    assert succeed("-c", script, program=[sys.executable]).stdout == "9 False\n[]\n"


def test_a_run_on_own_datasets_gives_its_model_and_refuses_images():
    data = torch.utils.data.TensorDataset(torch.rand(8, 4), torch.arange(8) % 2)
    done = trainer.fit("train.batch_size=8", "train.steps=1", model=torch.nn.Linear(4, 2), train_data=data)
    loaded = trainer.load(done.dir, model=torch.nn.Linear(4, 2))
    assert torch.equal(loaded(data.tensors[0]), done.model(data.tensors[0]))
    with pytest.raises(trainer.UserError, match="records no classes and preprocessing"):
        loaded.predict(b"")
