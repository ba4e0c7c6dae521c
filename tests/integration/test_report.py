import base64
import io
import json
import re
import shlex
import shutil
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import wandb
from PIL import Image

import trainer
from support.images import write_folders
from support.runs import ROOT, config_for, contents, cut_at, fit_all, in_this_process, rows
from support.wandb_files import read_offline_run, records
from trainer.tracking.html.page import render
from trainer.tracking.logged_run import LoggedRun
from trainer.tracking.validation import Validation

HOSTILE = '<img src=x onerror="alert(1)">[bold]\x1b[2J'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows, self.text, self._cell = [], [], "", False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._cell = True

    def handle_endtag(self, tag):
        self._cell = self._cell and tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._cell:
            self.rows[-1][-1] += data

    def all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]


def page_of(path):
    return Page(Path(path).read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = write_folders(tmp_path_factory.mktemp("report"), train=48, val=23)
    for split in ("train", "val"):
        (root / split / "ant").rename(root / split / HOSTILE)
    for path in sorted(root.glob("val/bee/*"))[:3]:
        path.rename(root / "val/cow" / path.name)
    return fit_all(2, root.parent, config_for(str(root)), {"reported": ["backend/zero3", "checkpoint.every_steps=10"]})[
        "reported"
    ]


def test_the_page_of_a_run_shows_what_predict_finds(run):
    page, source = page_of(run / "report.html"), Path(trainer.load_config(run / "config.yaml").data.source)
    answers = [(Path(one.path), one) for one in trainer.load(run).predict(source / "val")]
    counts = Counter((path.parent.name, one.label) for path, one in answers)
    classes = [HOSTILE, "bee", "cow"]
    for label in classes[1:]:
        assert [label, *(str(counts[label, other] or "") for other in classes)] in page.rows
    wrong = sorted((one for path, one in answers if one.label != path.parent.name), key=lambda one: -one.probability)
    assert len(wrong) >= 3
    assert [Path(image["alt"]).name for image in page.all("img")] == [Path(one.path).name for one in wrong]
    shown = Image.open(io.BytesIO(base64.b64decode(page.all("img")[0]["src"].partition(",")[2])))
    assert np.mean(shown, (0, 1)) == pytest.approx(np.mean(Image.open(wrong[0].path), (0, 1)), abs=2)
    lengths = [len(line["points"].split()) for line in page.all("polyline")]
    assert lengths.count(len(rows(run))) == 4  # loss, accuracy, rate and throughput
    assert ["optim.lr", "0.1"] in page.rows and any(row[0] == "versions torch" for row in page.rows)


def test_it_fetches_nothing_and_names_are_only_text(run):
    page = page_of(run / "report.html")
    assert not page.all("script") and not page.all("link") and not page.all("a")
    assert all(image["src"].startswith("data:") and "onerror" not in image for image in page.all("img"))
    assert HOSTILE.replace("\x1b", r"\x1b") in page.text and "\x1b" not in page.text


def test_several_runs_are_overlaid_with_their_differences(run, pictures):
    other = trainer.fit(config_for(pictures), "optim.lr=0.05", "train.steps=5", "log.report=false", "run.dir=other").dir
    before = contents(other)
    assert not Path("other/report.html").exists()
    assert in_this_process("report", run, other, cut_at(10, run, "unfinished"))[:2] == (0, "report.html\n")
    page = page_of("report.html")
    columns = {title: cells for title, *cells in zip(*page.rows[:4], strict=True)}
    assert columns["optim.lr"] == ["0.1", "0.05", "0.1"] and columns["state"] == ["finished", "finished", "unfinished"]
    assert "optim.momentum" not in columns and "none is named best" in page.text
    assert {group["class"].split()[0] for group in page.all("g")} == {"run0", "run1", "run2"}
    assert page.text.count("Confusion matrix") == 3 and "weights of step 10" in page.text
    assert contents(other) == before


def test_a_folder_of_many_runs_gives_the_table_of_trainer_runs_and_colours_the_best(run):
    for number in range(12):
        copy = shutil.copytree(run, f"many/{number:02}{HOSTILE}", ignore=shutil.ignore_patterns("checkpoints"))
        scores = json.loads(Path(copy, "summary.json").read_text()) | {"val_top1": number / 20}
        Path(copy, "summary.json").write_text(json.dumps(scores))
    Path(shutil.copytree(copy, "many/broken"), "run.json").write_text("{")
    shutil.copytree(ROOT / "tests/stored/run-v3-folds", "many/folds")
    assert in_this_process("report", "many", copy, "--out", "many.html")[0] == 0
    page, (header, *lines) = page_of("many.html"), in_this_process("runs", "many")[1].splitlines()
    assert page.rows[0] == header.split() and "14 runs" in page.text
    for (name, *cells), line in zip(page.rows[1:15], lines, strict=False):
        assert f"many/{name[2:]} {' '.join(cells)}".split() == line.split()
    drawn = re.findall(r'<g class="(\w+) validation"><title>(\w+)', Path("many.html").read_text())
    assert {name for colour, name in drawn if colour == "grey"} == {"00", "01", "folds"}
    assert len({colour for colour, _ in drawn}) == 11 and "best validation score is that of 11<img" in page.text
    assert "\x1b" not in page.text and all("onerror" not in image for image in page.all("img"))


@pytest.mark.parametrize("name", ["v1-images", "v2", "v3", "v3-folds", "v4", "v5", "v5-text"])
def test_a_run_of_an_earlier_release_has_a_report(name):
    shutil.copytree(ROOT / f"tests/stored/run-{name}", "old")
    assert in_this_process("report", "old")[:2] == (0, "old/report.html\n")


def test_the_terminal_and_the_page_say_the_same_and_their_commands_work(pictures):
    settings = [f"data.source={pictures}", "model.name=mlp", "train.steps=8", "train.batch_size=auto"]
    status, output, errors = in_this_process("train", *settings, "checkpoint.every_steps=4", "run.dir=my runs/it's")
    page = page_of("my runs/it's/report.html")
    assert status == 0 and re.search("The trainer chose .*data.image_size=12, .*train.batch_size=16", errors)
    [verdict] = re.findall("The model does .*", errors)
    assert f"{json.loads(output)['val_top1']:.1%} of 23" in verdict
    commands = re.findall(r":  +(trainer .*)", errors)
    assert all(part in page.text for part in (verdict, "data.image_size=12", *commands))
    predict, export, listing = (shlex.split(one.replace("YOUR_IMAGES", f"{pictures}/val"))[1:] for one in commands)
    assert in_this_process(*predict)[0] == in_this_process(*listing)[0] == 0
    assert export[:4] == ["export", "my runs/it's", "--out", "it-s.onnx"]

    assert in_this_process("report", cut_at(4, "my runs/it's", "cut"))[0] == 0
    [resume] = re.findall(r"(trainer train .*)Compare", page_of("cut/report.html").text)
    status, again, errors = in_this_process(*shlex.split(resume)[1:])
    assert "Resuming from step 4" in errors and json.loads(again)["val_loss"] == json.loads(output)["val_loss"]


def test_it_needs_no_data_and_spares_a_page_that_is_not_its_own(pictures):
    shutil.copytree(pictures, "data")
    Path("run").mkdir()
    Path("run/report.html").write_text("mine")
    trainer.fit(config_for("data"), "train.steps=1", "run.dir=run")
    shutil.rmtree("data")
    assert in_this_process("report", "run")[0] == 2 and Path("run/report.html").read_text() == "mine"
    assert in_this_process("report", "run", "--out", "a/b.html")[0] == 0
    assert "Confusion matrix" in page_of("a/b.html").text


def test_a_thousand_classes_get_a_picture_and_their_worst_pairs():
    confusion = [(number, number, 40) for number in range(1000)] + [(7, 900, 30), (8, 3, 2)]
    validation = Validation(step=1, classes=[f"c{n}" for n in range(1000)], confusion=confusion, mistakes=[])
    log = [{"step": step, "train/loss": 1 / step, "lr": None} for step in range(1, 20_000)]
    text = render(LoggedRun("many", log, None, {}, {}, validation)).decode()
    page = Page(text)
    assert len(text) < 300_000 and ["c7", "c900", "30"] in page.rows
    assert next(row for row in page.rows if row[0].startswith("c") and len(row) == 5 and row[0] != "class")[0] == "c7"
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(page.all("img")[0]["src"].partition(",")[2]))))
    assert pixels[1, 225, 0] > pixels[1, 225, 2] and pixels[100, 100, 2] > pixels[100, 100, 0]


def test_wandb_gets_the_matrix_the_predictions_and_on_request_the_model(pictures, request):
    request.addfinalizer(wandb.teardown)  # or the commands of later tests would share this process's client
    settings = [
        "log.wandb.mode=offline",
        "log.wandb.artifact=true",
        "log.wandb.images=true",
        "train.steps=2",
        "run.dir=run",
    ]
    done = trainer.fit(config_for(pictures), settings).summary
    [file] = Path("run/wandb").glob("offline-run-*/*.wandb")
    last = read_offline_run(file)["history"][-1]
    tables = {
        name: json.loads((file.parent / "files" / last[f"val/{name}.path"]).read_text())["data"]
        for name in ("confusion_table", "predictions")
    }
    right = sum(count for label, predicted, count in tables["confusion_table"] if label == predicted)
    assert right == pytest.approx(23 * done["val_top1"]) and len(tables["predictions"]) >= 16
    [model] = [record.artifact for record in records(file) if record.artifact.type == "model"]
    assert {entry.path for entry in model.manifest.contents} == {"model.safetensors", "config.yaml"}
