"""No hold-out or fold leaks. The labels are random, so only a leak can score above chance."""

import csv
import io
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import trainer
from support.formats import opened, write_tar
from support.runs import answer, cut_at, difference
from trainer.errors import UserError

MEMORISE = ["model.name=mlp", "train.batch_size=20", "optim.lr=0.02", "train.epochs=8", "log.report=false"]
MEMORISE += ["data.holdout=0.3", "eval.every_epochs=8"]
BRIEFLY = ["model.name=mlp", "train.batch_size=8", "train.steps=4", "log.report=false"]
PAIRS = 160


def encoded(pixels, form="PNG", **options):
    Image.fromarray(pixels).save(out := io.BytesIO(), form, **options)
    return out.getvalue()


def noise(kind):
    """Pairs of images with one random label: identical, equal but for their encoding, or nearly equal."""
    rng, samples = np.random.default_rng(0), []
    for pair in range(PAIRS):
        pixels, label = rng.integers(0, 250, (12, 12, 3), dtype=np.uint8), int(rng.integers(2))
        other = {"copies": encoded(pixels), "encodings": encoded(pixels, "BMP"), "alike": encoded(pixels + 1)}[kind]
        samples += [(encoded(pixels), label, pair), (other, label, pair)]
    return [samples[place] for place in rng.permutation(len(samples))]


def write(form, samples, column=None, root=Path("set")):
    root.mkdir(exist_ok=True)
    if form in ("folders", "table"):
        rows = [["path", "label", *[column] * bool(column)]]
        for number, (content, label, pair) in enumerate(samples):
            (path := root / (f"{label}/{number}.png" if form == "folders" else f"{number}.png")).parent.mkdir(
                exist_ok=True
            )
            path.write_bytes(content)
            rows.append([path.relative_to(root), label, *[f"p{pair}"] * bool(column)])
        if form == "table" or column:
            (root / "metadata.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    elif form == "npz":
        images = [np.array(Image.open(io.BytesIO(content))) for content, _, _ in samples]
        np.savez(root / "set.npz", x=np.stack(images), y=[label for _, label, _ in samples])
    for shard, start in enumerate(range(0, len(samples), 40) if form in ("tar", "parquet") else ()):
        own, path = samples[start : start + 40], root / f"train-{shard}.{form}"
        if form == "parquet":
            rows = {"image": [{"bytes": one[0], "path": None} for one in own], "label": [one[1] for one in own]}
            datasets.Dataset.from_dict(rows | ({column: [one[2] for one in own]} if column else {})).to_parquet(path)
        else:
            files = {}
            for number, (content, label, pair) in enumerate(own, start):
                facts = {"label": label} | ({column: pair} if column else {})
                files |= {f"{number}.png": content, f"{number}.json": json.dumps(facts).encode()}
            write_tar(path, files)
    return f"data.source={root}"


def is_chance(summary):
    """Within three standard deviations, for the pairs that validate. A leak scores over 80%."""
    return abs(summary["val_top1"] - 0.5) < 3 * 0.5 / (summary["val_samples"] / 2) ** 0.5


@pytest.mark.parametrize(
    ("kind", "form", "column", "keys"),
    [
        ("copies", "folders", None, ""),
        ("copies", "folders", None, "data.screen=lazy"),
        ("copies", "folders", None, "data.screen=false data.folds=3"),
        ("copies", "npz", None, ""),
        ("copies", "tar", None, "data.stream=true data.screen=lazy"),
        ("encodings", "table", None, "data.folds=3"),
        ("encodings", "parquet", None, "data.stream=true"),
        ("alike", "table", "Patient ID", ""),
        ("alike", "table", "subject", "data.folds=3"),
        ("alike", "table", "whale_id", ""),
        ("alike", "folders", "lesion_id", ""),
        ("alike", "parquet", "StudyInstanceUID", ""),
        ("alike", "parquet", "patient", "data.stream=true"),
        ("alike", "tar", "patient_id", ""),
        ("alike", "tar", "site", "data.stream=true data.group=site"),
    ],
)
@pytest.mark.slow
def test_random_labels_score_no_more_than_chance(kind, form, column, keys):
    summary = trainer.fit(MEMORISE, write(form, noise(kind), column), keys.split(), "run.dir=run").summary
    assert is_chance(summary) and summary["val_samples"] > 80


def test_without_its_groups_the_same_set_does_leak():
    source = write("table", noise("alike"), "patient_id")
    assert trainer.fit(MEMORISE, source, "data.group=none", "run.dir=run").summary["val_top1"] > 0.75


def validated(*settings):
    val = opened("set", *settings)["val"]
    return sorted(val.image(index).tobytes() for index in range(len(val)))


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_a_sample_has_one_side_whole_and_streamed_even_from_sorted_shards_with_a_broken_image(form):
    samples = sorted(noise("copies"), key=lambda sample: sample[1])
    write(form, [*samples[:7], (b"broken", 0, 0), *samples[7:]])
    whole = validated("data.stream=false")
    assert validated("data.stream=true") == whole and len(whole) == 32


@pytest.mark.parametrize(("first", "second"), [("false", "true"), ("true", "false")])
def test_a_start_from_weights_scores_no_image_that_they_trained_on(first, second):
    source = write("tar", noise("copies"))
    trained = trainer.fit(MEMORISE, source, f"data.stream={first}", "run.dir=first").summary
    again = [*BRIEFLY, source, f"data.stream={second}", "model.weights=first", "optim.lr=0", "run.dir=second"]
    summary = trainer.fit(again).summary
    assert trained["train_top1"] > 0.8 and is_chance(summary)
    assert (summary["val_samples"], summary["val_top1"]) == (trained["val_samples"], trained["val_top1"])
    shutil.copytree("set", "moved")
    scored = answer("eval", "first", "data.source=moved", f"data.stream={second}")
    assert (scored["val_samples"], scored["val_top1"]) == (trained["val_samples"], trained["val_top1"])


@pytest.mark.parametrize("keys", ["", "data.folds=3"])
def test_weights_that_trained_on_everything_get_no_hold_out_of_it(keys):
    source = write("folders", noise("alike"))
    trainer.fit(BRIEFLY, source, "data.holdout=0", "run.dir=first")
    with pytest.raises(UserError, match=r"trained on some of the samples that would validate it. Set data.val"):
        trainer.fit(BRIEFLY, source, keys.split(), "model.weights=first", "run.dir=second")


@pytest.mark.parametrize(
    ("kind", "column", "earlier"), [("copies", None, "data.split_by=position"), ("alike", "case", "data.group=none")]
)
def test_a_start_from_a_run_whose_hold_out_leaked_keeps_only_its_unseen_images(kind, column, earlier):
    source = write("table", samples := noise(kind), column)

    def pairs(run):
        with open(f"{run}/val-predictions.csv") as file:  # noqa: PTH123
            return [samples[int(Path(row["path"]).stem)][2] for row in csv.DictReader(file)]

    trainer.fit(MEMORISE, source, earlier, "train.epochs=1", "run.dir=first")
    trainer.fit(BRIEFLY, source, "model.weights=first", "run.dir=second")
    unseen = [pair for pair in pairs("first") if pairs("first").count(pair) == 2]
    assert sorted(pairs("second")) == sorted(unseen) and 0 < len(unseen) < len(pairs("first"))


def test_a_resume_of_a_streamed_hold_out_does_not_read_the_set_again(messages):
    settings = [*BRIEFLY, write("tar", noise("copies")), "data.stream=true", "checkpoint.every_steps=2"]
    trainer.fit(settings, "data.cache_dir=first", "run.dir=unbroken")
    assert "read once, to know their samples" in messages.text
    messages.clear()
    trainer.fit(settings, "data.cache_dir=second", f"run.dir={cut_at(2, 'unbroken', 'run')}")
    assert "read once" not in messages.text and difference("unbroken", "run") == 0


@pytest.mark.parametrize(
    ("form", "keys"),
    [("folders", ""), ("folders", "data.screen=lazy"), ("npz", ""), ("tar", "data.stream=true data.screen=true")],
)
def test_the_images_that_a_given_split_shares_with_training_are_counted_in_the_summary(form, keys):
    samples = noise("alike")
    write(form, samples[33:100], root=Path("other"))
    settings = [*BRIEFLY, write(form, samples[:40] + samples[200:]), "data.val=other", *keys.split(), "run.dir=run"]
    assert trainer.fit(settings).summary["val_samples_in_train"] == 7


def test_the_patients_that_a_given_split_shares_with_training_are_counted_too():
    samples = sorted(noise("alike"), key=lambda sample: sample[2])
    write("table", samples[41:100], "patient", Path("other"))
    summary = trainer.fit(BRIEFLY, write("table", samples[:41], "patient"), "data.val=other", "run.dir=run").summary
    assert (summary["val_samples_in_train"], summary["val_groups_in_train"]) == (0, 1)


def test_a_column_of_too_few_groups_is_refused_with_the_key_and_another_kind_of_id_is_passed_over():
    samples = [(content, label, pair % 3) for content, label, pair in noise("alike")]
    write("table", samples, "subject")
    with pytest.raises(UserError, match=r"share a subject form only 3 groups.*data\.group"):
        opened("set")
    write("table", samples, "camera_id")
    assert len(opened("set")["val"]) == 32


def test_local_shards_that_are_written_again_at_the_same_sizes_do_not_get_the_old_rows_held_out():
    samples = [(encoded(np.array(Image.open(io.BytesIO(one[0]))), "BMP"), *one[1:]) for one in noise("copies")]
    settings = [write("tar", samples), "data.stream=true"]
    first = trainer.fit(MEMORISE, settings, "run.dir=first").summary
    write("tar", samples[::-1])
    second = trainer.fit(BRIEFLY, settings, "model.weights=first", "optim.lr=0", "run.dir=second").summary
    assert is_chance(second) and second["val_top1"] == first["val_top1"]
