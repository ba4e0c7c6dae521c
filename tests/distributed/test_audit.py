"""`trainer audit` and `backend.check_every_steps`, on runs with a known flaw and on runs without."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import trainer
from support import flawed, steps, text
from support.groups import in_group
from support.runs import config_for, contents, difference, in_this_process, quick_where, saved_steps, weights

SHORT = "train.steps=12", "checkpoint.every_steps=6"


def made(*settings, flaw=None, processes=1, name="run"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAW", str(flaw))
        return in_group(processes, lambda: trainer.fit(flawed.CONFIG, SHORT, settings, f"run.dir={name}").dir)


def audited(*words, processes=1):
    status, output, errors = in_group(processes, lambda: in_this_process("audit", "run", "--json", *words))
    return status, json.loads(output) if output else errors


@pytest.mark.parametrize(
    ("layout", "exact"),
    quick_where(lambda *case: case == ("zero3", True), [(a, b) for a in ("zero3", "fsdp") for b in (True, False)]),
)
def test_a_sound_run_passes_on_another_layout_and_is_left_as_it_was(layout, exact):
    before = contents(made(f"backend.exact={exact}", "task.args.flaw=nan"))
    status, found = audited(f"backend/{layout}", processes=2)
    assert (status, found["verdict"]) == (0, "same" if exact else "rounding") and contents("run") == before
    assert [(one["from"], one["to"]) for one in found["stretches"]] == [(0, 6), (6, 12)]


def test_a_forward_pass_that_was_off_by_one_part_in_five_million_is_found():
    made("backend/exact", flaw="rounding")
    status, found = audited()
    assert (status, found["stretches"][0]["step"]) == (1, 2) and found["stretches"][0]["tensor"] in weights("run")


@pytest.mark.parametrize("exact", [True, False])
def test_a_swapped_sample_is_found_at_its_step(exact):
    from trainer.data.sampler import ShuffledSampler

    made(f"backend.exact={exact}", "log.every_steps=1", flaw="swapped")
    step = ShuffledSampler(0, flawed.SAMPLES).epoch_order(0).tolist().index(flawed.CULPRIT) // 230 + 1
    status, found = audited()
    assert (status, found["stretches"][-1]["step"]) == (1, step if exact else -(-step // 6) * 6)


def test_other_arithmetic_or_another_length_is_no_proof(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trainer.engine.record.numerics", lambda _device: {"torch": "2.0"})
        made("backend/exact", flaw="rounding")
    status, found = audited()
    assert status == 2 and "proves nothing" in found["stretches"][0]["cause"] and "torch 2.0 ->" in str(found)
    made("backend/exact", "train.steps=20", "checkpoint.keep=2")
    assert "Add --from 12" in audited()[1]["stretches"][0]["cause"]
    assert audited("--from", "12") == (0, {"verdict": "same", "stretches": [{"from": 18, "to": 20, "verdict": "same"}]})


def test_images_with_start_weights_pass_until_the_final_file_is_changed(pictures):
    first = trainer.fit(config_for(pictures), "train.steps=2", "run.dir=first").dir
    trainer.fit(config_for(pictures), "train.steps=8", f"model.weights={first}", "run.dir=run")
    assert in_this_process("audit", "run")[:2] == (
        0,
        "steps 1 to 6: They give the same bits.\nsteps 7 to 8: They give the same bits.\n",
    )
    save_file({name: value + 1 for name, value in weights("run").items()}, "run/model.safetensors")
    assert "model.safetensors has other values" in audited()[1]["stretches"][-1]["cause"]
    assert "Give only a layout" in audited("optim.lr=1")[1]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "dpo lora"])
def test_a_language_model_passes_and_checks_itself(recipe):
    rows = text.write_rows("rows.jsonl", text.pairs(16))
    own = (
        f"model.name={text.checkpoint(Path('tiny').absolute())}",
        f"data.source={rows}",
        "data.holdout=0",
        "backend/exact",
    )
    own += "train.batch_size=8", "train.steps=4", "checkpoint.every_steps=3", "backend.check_every_steps=2"
    trainer.fit(recipe.split(), own, "run.dir=run", "log.report=false")
    assert audited("backend/fsdp", processes=2)[1]["verdict"] == "same"


CHECKED = [("auto", 1, False), ("ddp", 3, False), ("zero2", 2, False), ("zero3", 3, True), ("fsdp", 2, False)]


@pytest.mark.parametrize(("layout", "processes", "exact"), quick_where(lambda layout, *_: layout == "auto", CHECKED))
def test_checks_leave_a_sound_run_as_it_is(layout, processes, exact):
    own = f"backend.strategy={layout}", f"backend.exact={exact}", *(() if exact else ["train.micro_batch_size=auto"])
    checked = made(*own, "backend.check_every_steps=2", processes=processes)
    assert difference(checked, made(*own, processes=processes, name="plain")) == 0


@pytest.mark.parametrize("name", ["gan", "contrastive", "two_means"])
def test_a_step_of_the_users_own_can_be_checked(name):
    plain, checked = (
        trainer.fit(steps.CONFIG, f"backend.check_every_steps={every}", **steps.made(name)).dir for every in ("null", 1)
    )
    assert difference(plain, checked) == 0


class Flip:
    """After step 7, the second process gets one wrong bit: in a weight, or in all that it computes from then on."""

    def __init__(self, model):
        self.model = model

    def on_step(self, run):
        if run.step == 7 and self.model is None:
            os.environ["FLAW"] = "a bit on 1"
        elif run.step == 7 and os.environ["RANK"] == "1":
            self.model.head.weight.data.view(torch.int32)[0, 0] ^= 1


FLIPS = [("ddp", 3, True), ("ddp", 3, False), ("zero3", 3, False), ("fsdp", 3, False), ("ddp", 2, False)]


@pytest.mark.parametrize(("layout", "processes", "in_a_weight"), quick_where(lambda *case: case[2], FLIPS))
def test_a_flipped_bit_is_caught_at_the_next_check_and_never_saved(layout, processes, in_a_weight):
    def work():
        objects, own = flawed.objects(), flawed.CONFIG | {"task.factory": None, "backend.check_every_steps": 5}
        flip = Flip(objects["model"] if in_a_weight else None)
        with pytest.raises(trainer.RunError) as caught:
            trainer.fit(own, SHORT, f"backend/{layout}", "run.dir=run", callbacks=[flip], **objects)
        return str(caught.value)

    message = in_group(processes, work, fresh=True)
    blame = "The odd one out is process 1 (" if processes == 3 else "It is not known which is wrong"
    assert message.startswith("After step 10") and blame in message and saved_steps("run") == [6]


@pytest.mark.slow
def test_rounding_in_half_precision_is_not_taken_for_a_fault():
    made("backend.precision=bf16", "backend/ddp", "backend.reduce_dtype=bf16", "train.steps=6", processes=2)
    assert audited("backend/fsdp", processes=3)[1]["verdict"] in ("rounding", "unknown")
