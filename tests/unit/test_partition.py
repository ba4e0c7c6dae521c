"""Hold-outs and folds: stratified, with groups kept whole, or from a column."""

from pathlib import Path

import numpy as np
import pytest

from support.formats import flat, opened
from trainer import UserError

COUNT = 120
CLASSES = np.repeat([0, 1, 2], [80, 30, 10])


@pytest.fixture(autouse=True)
def _set():
    for number in range(COUNT):
        flat(f"set/images/{number}.png", number)
    rows = [f"{n},p{n // 2},{label},{n % 3 - 1}.0,{n * n / 7:.2f}" for n, label in enumerate(CLASSES)]
    Path("set/train.csv").write_text("\n".join(["id,patient_id,label,part,size", *rows]))


def held(*overrides, **settings):
    train, val = (
        [int(one.image(n)[0, 0, 0]) for n in range(len(one))] for one in opened("set", *overrides, **settings).values()
    )
    assert sorted(train + val) == list(range(COUNT))
    return np.array(val)


@pytest.mark.parametrize("group", ["none", None, "Patient ID"])
def test_folds_hold_each_image_once_and_each_class_evenly(group):
    folds = [held(folds=5, fold=fold, group=group) for fold in range(5)]
    assert sorted(np.concatenate(folds)) == list(range(COUNT))
    assert all(np.bincount(CLASSES[fold]).tolist() == [16, 6, 2] for fold in folds)
    assert all(set(fold) == set(fold ^ 1) for fold in folds) == (group != "none")
    assert held("seed=1", folds=5, fold=0, group=group).tolist() == folds[0].tolist()


def test_a_hold_out_keeps_groups_whole_also_those_that_it_finds(messages):
    val = held(group="patient_id", holdout=0.2)
    assert set(val) == set(val ^ 1) and abs(len(val) - 24) <= 2 and "data.group" not in messages.text
    assert held(holdout=0.2).tolist() == val.tolist() and "share a patient_id stay on one side" in messages.text


def test_values_are_stratified_by_their_quantiles():
    assert np.bincount(held(labels="size", folds=4, fold=1, group="none") // 20).tolist() == [5] * 6


def test_folds_from_a_column_in_which_minus_one_always_trains():
    assert held(folds="part", fold=1).tolist() == list(range(2, COUNT, 3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": "part", "fold": 2}, "the column part has 0, 1"),
        ({"folds": "part", "group": "patient_id"}, "groups are in both training and validation: p0"),
        ({"folds": "size"}, "cannot name a fold"),
        ({"folds": 61, "group": "patient_id"}, "for 60 groups"),
        ({"group": "ward"}, "has no such column"),
        ({"folds": 3, "fold": 3}, "from 0 to 2"),
        ({"folds": 1}, "folds"),
        ({"fold": 0}, "fold is one of data.folds"),
        ({"folds": 3, "val": "set"}, "remove data.val"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(UserError, match=message):
        held(**settings)
