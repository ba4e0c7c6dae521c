"""Steps of the user's own, losses across samples, phases and experts: each is a plain loop on any layout."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from torch.utils.data import default_collate

import trainer
from support import steps
from support.groups import in_group
from support.runs import cut_at, difference, quick_where, rows, summary
from support.steps import CONFIG, made
from trainer.backend.fsdp_units import _LEAST_SIZE

LAYOUTS = ["auto", "ddp", "zero2", "zero3", "fsdp"]
KINDS = ["preference", "contrastive", "gan", "experts"]
QUICK = {("preference", "zero3"), ("contrastive", "fsdp"), ("gan", "zero2"), ("experts", "zero3")}


@cache
def expected(kind, **arguments):
    return steps.plain_loop(made(kind, **arguments))


def fit(kind, layout, *settings, processes=2, unit=_LEAST_SIZE, **arguments):
    def work():
        with patch("trainer.backend.fsdp_units._LEAST_SIZE", unit):
            return trainer.fit(CONFIG, f"backend.strategy={layout}", settings, **made(kind, **arguments)).dir

    return in_group(1 if layout == "auto" else processes, work)


def check(kind, layout, micro, **arguments):
    folder, (state, losses) = (
        fit(kind, layout, f"train.micro_batch_size={micro}", **arguments),
        expected(kind, **arguments),
    )
    assert difference(folder, state) < 2e-6 < difference(state, made(kind, **arguments)["model"].state_dict()) / 1000
    assert [row["train/loss"] for row in rows(folder)] == pytest.approx(losses, abs=1e-5)
    return folder


@pytest.mark.parametrize(
    ("kind", "layout", "micro"),
    quick_where(
        lambda kind, layout, micro: micro == 2 and (layout == "auto" or (kind, layout) in QUICK),
        [(kind, layout, micro) for kind in KINDS for layout in LAYOUTS for micro in (1, 2, 4)],
    ),
)
def test_it_is_the_plain_loop(kind, layout, micro):
    check(kind, layout, micro)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_has_one_digest_and_resumes_on_another_layout(kind, tmp_path):
    exact = ["backend/exact", "train.micro_batch_size=2", "checkpoint.every_steps=1", "checkpoint.keep=3"]
    folders = [fit(kind, layout, *exact, processes=3 if layout in ("ddp", "zero3") else 2) for layout in LAYOUTS]
    for folder, layout in zip(folders[2:], ("fsdp", "auto", "zero2"), strict=True):
        folders.append(fit(kind, layout, *exact, f"run.dir={cut_at(2, folder, tmp_path / layout)}"))
    assert len({summary(folder)["weights_sha256"] for folder in folders}) == 1
    assert difference(folders[0], expected(kind)[0]) < 2e-6


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero3", "fsdp"])
@pytest.mark.parametrize(
    ("kind", "more", "unit"),  # with smaller units under FSDP, a GAN that is quick to train has some of its own
    [("gan", {"width": 60_000, "penalty": True}, 200_000), ("experts", {"width": 20_000}, _LEAST_SIZE)],
)
def test_parts_that_are_large_enough_to_be_gathered_apart_follow_one_process(kind, more, unit, layout):
    settings = ["train.micro_batch_size=2", f"backend.activation_checkpointing={'penalty' not in more}"]
    alone, sharded = (fit(kind, one, *settings, unit=unit, **more) for one in ("auto", layout))
    assert difference(alone, sharded) < difference(alone, made(kind, **more)["model"].state_dict()) / 100


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize(("kind", "precision"), [("gan", "fp16"), ("contrastive", "bf16"), ("experts", "bf16")])
def test_mixed_precision_with_an_average_follows_one_process_and_resumes(kind, precision, layout, tmp_path):
    settings = [f"backend.precision={precision}", "train.micro_batch_size=2", "ema.decay=0.5", "train.steps=6"]
    settings += ["checkpoint.every_steps=3"]
    alone, own = (fit(kind, one, *settings) for one in ("auto", layout))
    resumed = fit(kind, "auto", *settings, f"run.dir={cut_at(3, own, tmp_path / 'cut')}")
    assert (
        max(difference(alone, own), difference(alone, resumed))
        < difference(alone, made(kind)["model"].state_dict()) / 20
    )


@pytest.mark.parametrize(("layout", "counted"), [("auto", False), ("auto", True), ("ddp", False), ("fsdp", True)])
def test_several_means_each_have_their_own_count(layout, counted):
    assert {"train/values", "train/classes"} <= rows(check("two_means", layout, 1, counted=counted))[0].keys()


@pytest.mark.parametrize(("layout",), quick_where(lambda layout: layout == "auto", [(one,) for one in LAYOUTS]))
def test_a_step_may_differentiate_by_itself(layout):
    check("gan", layout, 2, penalty=True)


@pytest.mark.parametrize("kind", ["preference", "contrastive", "gan", "two_means"])
def test_validation_gives_the_whole_sets_loss_and_figures(kind):
    objects = made(kind)
    data, model, step = objects["train_data"], objects["model"], objects["step"]
    found = trainer.fit(CONFIG, "train.micro_batch_size=2", **objects, val_data=data).summary
    given = [function(model, default_collate(data)) for function in (step.values() if kind == "gan" else [step])]
    given = list(map(objects.get("batch_loss", lambda same: same), given))
    assert found["val_loss"] == pytest.approx(sum(map(steps.total, given)).item(), abs=1e-6)
    for name in given[0].keys() - {"loss"}:
        assert found[f"val_{name}"] == pytest.approx(given[0][name].float().mean().item(), abs=1e-6)
    scoring = {key: objects[key] for key in ("model", "step", "batch_loss") if key in objects}
    alone = trainer.evaluate("eval.batch_size=8", val_data=data, **scoring)
    assert alone["val_loss"] == pytest.approx(found["val_loss"], abs=1e-6)


def test_a_loss_across_samples_keeps_its_dropout_masks_and_the_memory_of_one_micro_batch():
    passes = []

    def noting(model, batch):
        outputs = steps.embed(model, batch)
        passes.append((torch.is_grad_enabled(), outputs["query"].detach()))
        return outputs

    class Start:
        def on_start(self, run):
            passes.clear()

    objects = made("contrastive", dropout=0.5) | {"step": noting, "callbacks": [Start()]}
    trainer.fit(CONFIG, "train.micro_batch_size=2", "train.steps=1", **objects)
    assert [(has_graph, len(query)) for has_graph, query in passes] == [(False, 2)] * 4 + [(True, 2)] * 4
    assert all(first[1].equal(second[1]) for first, second in zip(passes[:4], passes[4:], strict=True))


def test_with_dropout_the_default_micro_batch_is_shared_and_the_run_is_that_of_one_process():
    alone, shared = (fit("contrastive", layout, dropout=0.3) for layout in ("auto", "ddp"))
    assert difference(alone, shared) < 2e-6 < difference(alone, expected("contrastive")[0]) / 100


def test_a_model_may_be_a_function_and_the_result_is_the_users_module():
    objects = made("gan") | {"model": lambda: made("gan")["model"]}
    result = trainer.fit(CONFIG, "backend.processes=2", **objects)
    assert type(result.model) is torch.nn.ModuleDict
    assert difference(result.model.state_dict(), expected("gan")[0]) < 2e-6


def centred(model, batch):
    outputs = steps.embed(model, batch)
    return outputs | {"query": outputs["query"] - outputs["query"].mean(0)}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("contrastive", lambda _: {"step": centred}, "rows of query .* depend on the other samples"),
        ("contrastive", lambda _: {"step": lambda model, _: {"scale": model.log_scale}}, "a row for each sample"),
        (
            "contrastive",
            lambda given: {"batch_loss": lambda rows: steps.info_nce(rows)["loss"] * given["model"].log_scale},
            "trainable tensor of its own",
        ),
        ("contrastive", lambda _: {"batch_loss": None}, "It must give the loss"),
        ("gan", lambda _: {"optimizer": steps.sgd}, "dict with the keys critic, generator"),
        ("gan", lambda _: {"optimizer": None}, "dict with the keys critic, generator"),
        (
            "gan",
            lambda _: {"optimizer": lambda m: {"critic": steps.sgd(m), "generator": steps.sgd(m)}},
            "several of the",
        ),
        ("preference", lambda _: {"loss": torch.nn.MSELoss()}, "loss does not apply"),
        ("two_means", lambda _: {"count": lambda batch: {"values": batch["mask"].sum()}}, "none for classes"),
        ("two_means", lambda _: {"count": lambda batch: len(batch["mask"])}, "count gives another number"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(kind, changes, message):
    objects = made(kind)
    with pytest.raises(trainer.UserError, match=message):
        trainer.fit(CONFIG, "train.micro_batch_size=2", **objects | changes(objects))
