"""What a loss is a mean of is measured, and the model gets what a plain loop would give it."""

import threading

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional

import trainer
from support import heads, steps
from support.groups import in_group
from support.heads import HEADS, head
from support.runs import difference, quick_where
from support.steps import CONFIG, points

# No count fits these: two means with other counts, a term across samples, or scores for the padding.
REFUSED = {"mixtral-balanced", "bert-spans", "bert-pretraining", "yolos", "clip"}


def gap(make, *settings, processes=1, reference=None):
    """Returns how far a run ends from the plain loop, as a share of the largest update."""

    def made(function):
        torch.manual_seed(0)
        return {"optimizer": steps.sgd} | function()

    wanted, start = steps.plain_loop(made(reference or make))[0], made(make)["model"].state_dict()
    state = in_group(processes, lambda: trainer.fit(CONFIG, settings, **made(make)).model.state_dict())
    return difference(state, wanted) / difference(start, wanted)


class Around(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, **batch):
        return self.function(self.parts, batch)


@pytest.mark.parametrize(
    ("name",), quick_where(lambda name: name in ("ctc", "ctc-sum", "clip"), [(one,) for one in HEADS])
)
def test_each_head_of_transformers_gives_the_plain_update_or_is_refused(name):
    if name in REFUSED:
        with pytest.raises(trainer.UserError, match=r"pass count=.*batch_loss=.*train.micro_batch_size=8"):
            gap(lambda: head(name), "train.micro_batch_size=2")
    assert gap(lambda: head(name), f"train.micro_batch_size={8 if name in REFUSED else 2}") < 1e-4


def test_a_loss_for_each_sequence_is_weighted_by_sequences_and_says_so(messages):
    def forward(parts, batch):
        logits = parts.inner(input_ids=batch["input_ids"]).logits[:, :-1]
        surprise = functional.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:], reduction="none").sum(1)
        return {"loss": functional.softplus(surprise / 20).mean()}

    assert (
        gap(
            lambda: (given := head("llama")) | {"model": Around(forward, inner=given["model"])},
            "train.micro_batch_size=2",
        )
        < 1e-4
    )
    assert "The loss is a mean over samples, as measured." in messages.text


def test_a_metric_of_ctc_gets_whole_sequences():
    shapes, given = [], head("ctc")

    def rate(outputs, labels):
        shapes.append((outputs.logits.ndim, labels.ndim))
        return 0.0

    summary = trainer.fit(CONFIG, **given, val_data=given["train_data"], metrics={"rate": rate}).summary
    assert set(shapes) == {(3, 2)} and "val_perplexity" not in summary


def test_a_label_that_the_loss_ignores_counts_though_no_measured_row_has_it():
    """Every row that is looked at has all its labels, and the head starts at zero, so all losses are equal."""

    def make():
        model, labels = nn.Conv1d(2, 3, 1), torch.randint(3, (64, 6))
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        labels[1::4, 1:] = 255
        rows = list(zip(torch.randn(64, 2, 6), labels, strict=True))
        return {
            "model": model,
            "train_data": rows,
            "loss": lambda a, b: functional.cross_entropy(a, b, ignore_index=255),
        }

    assert gap(make, "train.batch_size=64", "train.micro_batch_size=2") < 1e-4


def test_a_summed_loss_is_summed_over_the_processes():
    make = lambda: points(nn.Linear(6, 3), loss=nn.CrossEntropyLoss(reduction="sum"))  # noqa: E731
    assert gap(make, "train.micro_batch_size=2", "optim.clip_norm=1", processes=2) < 1e-4


def test_a_loss_that_cannot_be_copied_is_measured_too():
    lock = threading.Lock()

    def across(outputs, _labels):
        with lock:
            return outputs.std(0).sum()

    with pytest.raises(trainer.UserError, match="is not the mean of its parts"):
        trainer.fit(CONFIG, "train.micro_batch_size=2", **points(nn.Linear(6, 3), loss=across))


def test_a_loss_that_cannot_be_measured_is_not_cut_by_a_guess():
    def needing_a_gradient(outputs, labels):
        outputs.retain_grad()
        return functional.cross_entropy(outputs, labels)

    def make():
        return points(nn.Linear(6, 3), loss=needing_a_gradient)

    with pytest.raises(trainer.UserError, match=r"cannot be measured.*pass count="):
        gap(make, "train.micro_batch_size=2")
    assert gap(lambda: make() | {"count": len}, "train.micro_batch_size=2") < 1e-4


def test_an_encoder_decoder_gets_its_decoders_inputs_with_a_loss_of_your_own():
    def loss(outputs, labels):
        return functional.cross_entropy(outputs.logits.transpose(1, 2), labels, label_smoothing=0.1)

    def plainly():
        return head("bart") | {"step": lambda model, batch: loss(model(**batch), batch["labels"])}

    assert gap(lambda: head("bart") | {"loss": loss}, "train.micro_batch_size=2", reference=plainly) < 1e-4


@pytest.mark.parametrize("has_mask", [False, True])
def test_packed_rows_do_not_see_each_other(has_mask):
    def wrapped(name="llama"):
        return (given := head(name)) | {
            "model": Around(lambda parts, batch: parts.inner(**batch), inner=given["model"])
        }

    def flattened(rows):
        batch = transformers.DataCollatorWithFlattening()([{"input_ids": row["input_ids"].tolist()} for row in rows])
        return batch | ({"attention_mask": torch.ones_like(batch["input_ids"])} if has_mask else {})

    assert gap(lambda: wrapped() | {"collate": flattened}, reference=wrapped) < 1e-4
    with pytest.raises(trainer.UserError, match="documents see each other"):
        trainer.fit(CONFIG, **wrapped("mamba") | {"collate": flattened})


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_teacher_stays_in_eval_mode_and_a_loaded_student_trains(is_loaded):
    modes = set()

    def forward(parts, batch):
        with torch.no_grad():
            wanted = parts.teacher(input_ids=batch["input_ids"]).logits
        modes.add((parts.student.training, parts.teacher.training))
        return {"loss": functional.mse_loss(parts.student(input_ids=batch["input_ids"]).logits, wanted)}

    class Start:
        def on_start(self, run):
            modes.clear()

    (given := head("gpt2", resid_pdrop=0.1))["model"].save_pretrained("saved")
    student, loaded = (transformers.GPT2LMHeadModel.from_pretrained("saved") for _ in range(2))
    model = Around(forward, student=student, teacher=loaded if is_loaded else given["model"].eval())
    trainer.fit(CONFIG, **given | {"model": model}, callbacks=[Start()])
    assert modes == {(True, False)} and not student.training


def test_labels_that_hide_every_end_token_are_refused():
    given = head("llama")
    for row in given["train_data"]:
        row["input_ids"] = row["labels"] = torch.cat([row["input_ids"][:-1], torch.tensor([2])])

    def hiding(rows):
        return (batch := heads.padded(rows)) | {"labels": batch["labels"].masked_fill(batch["labels"] == 2, -100)}

    with pytest.raises(trainer.UserError, match=r"end token \(2\).*never learn to stop"):
        trainer.fit(CONFIG, **given | {"collate": hiding})
    assert trainer.fit(CONFIG, **given).summary["steps"] == 3


class SetByItsFirstBatch(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.gain, self.is_set = nn.Parameter(torch.ones(6)), False

    def forward(self, x):
        if self.training and not self.is_set:
            self.gain.data, self.is_set = 1 / x.std(0), True
        return super().forward(x * self.gain)


def test_a_layer_that_sets_itself_sees_the_first_whole_batch_or_is_refused():
    assert gap(lambda: points(SetByItsFirstBatch())) < 1e-4
    with pytest.raises(trainer.UserError, match="sets gain from its first batch"):
        gap(lambda: points(SetByItsFirstBatch()), "train.micro_batch_size=2")


class Gathering(nn.Linear):
    def forward(self, x):
        dist.all_gather([torch.empty_like(x) for _ in range(dist.get_world_size())], x)
        return super().forward(x)


def reducing(outputs, labels):
    dist.all_reduce(count := torch.tensor(float(len(labels))))
    return functional.cross_entropy(outputs, labels, reduction="sum") * dist.get_world_size() / count


def refusal(*settings, **objects):
    def work():
        with pytest.raises(trainer.UserError) as caught:
            trainer.fit(CONFIG, settings, **objects)
        return str(caught.value)

    return in_group(2, work)


def test_a_collective_in_the_model_or_the_loss_is_refused():
    for objects in (points(Gathering(6, 3)), points(nn.Linear(6, 3), loss=reducing)):
        assert "calls a collective" in refusal("backend/zero3", **objects)


def test_a_loss_across_samples_keeps_its_batch_whole_on_two_processes_unless_it_is_told_to_cut_it():
    def make():
        return points(nn.Linear(6, 3), loss=lambda outputs, _: outputs.std(0).sum())

    assert gap(make, processes=2) < 1e-4
    assert "batch_loss=" in refusal("train.micro_batch_size=4", **make())


def test_a_loss_that_asks_accelerate_for_the_other_processes_sees_none():
    class Normalising(nn.Linear):
        def forward(self, x, labels):
            from accelerate import PartialState, utils

            count = torch.tensor(float((labels != -100).sum()))
            count = utils.reduce(count) if PartialState._shared_state else count
            return {"loss": functional.cross_entropy(super().forward(x), labels, reduction="sum") / count}

    def make():
        rows = [{"x": torch.randn(6), "labels": torch.tensor(n % 3 if n else -100)} for n in range(8)]
        return {"model": Normalising(6, 3), "train_data": rows}

    assert gap(make, processes=2) < 1e-4


@pytest.mark.parametrize(
    ("layout",), quick_where(lambda one: one == "zero3", [("zero1",), ("zero2",), ("zero3",), ("fsdp",)])
)
def test_layerdrop_on_sharded_weights_is_the_run_of_one_process(layout):
    def state(strategy):
        settings = CONFIG, "train.micro_batch_size=2", f"backend.strategy={strategy}"
        return trainer.fit(*settings, **head("ctc", layerdrop=0.4), optimizer=steps.sgd).model.state_dict()

    assert difference(in_group(2, lambda: state(layout)), state("auto")) < 2e-6


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero3", "fsdp"])
@pytest.mark.parametrize("name", ["mixtral", "segformer", "t5", "ctc-sum"])
def test_heads_with_experts_hooks_or_sums_give_the_plain_update_on_sharded_weights(name, layout):
    assert gap(lambda: head(name), "train.micro_batch_size=2", f"backend/{layout}", processes=2) < 1e-4


class LateSkipping(nn.Sequential):
    """Its first process skips a layer in training alone, after more passes than any probe makes."""

    def __init__(self):
        super().__init__(nn.Linear(6, 6), nn.Linear(6, 3))
        self.passes = 0

    def forward(self, x):
        self.passes += torch.is_grad_enabled()
        return self[1](x if self.passes > 2 and dist.get_rank() == 0 else self[0](x))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero2", "zero3", "fsdp"])
def test_a_skip_that_no_probe_saw_is_refused_and_the_key_settles_it(layout):
    settings = (
        CONFIG,
        f"backend/{layout}",
        "backend.processes=2",
    )
    with pytest.raises(trainer.UserError, match=r"for some micro-batches only.*whole_modules"):
        trainer.fit(*settings, **points(LateSkipping()))
    assert trainer.fit(*settings, "backend.whole_modules=['*']", **points(LateSkipping())).summary["steps"] == 3


class WithAnEmptyParameter(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.prefix = nn.Parameter(torch.zeros(0, 6))

    def forward(self, x):
        return super().forward(torch.cat([self.prefix, x]))


@pytest.mark.parametrize("layout", ["ddp", "zero2", "zero3", "fsdp"])
def test_a_parameter_of_size_zero_trains_with_the_rest(layout):
    torch.manual_seed(0)
    objects = points(WithAnEmptyParameter())
    state = in_group(2, lambda: trainer.fit(CONFIG, f"backend.strategy={layout}", **objects).model.state_dict())
    assert (
        state["prefix"].shape == (0, 6)
        and (state["weight"] - steps.plain_loop(objects)[0]["weight"]).abs().max() < 2e-6
    )


def test_a_parametrized_module_reaches_new_processes():
    assert gap(lambda: points(nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))), "backend.processes=2") < 1e-4


def test_complex_parameters_are_refused_by_name():
    (model := nn.Linear(6, 3)).gains = nn.Parameter(torch.ones(2, dtype=torch.cfloat))
    with pytest.raises(trainer.UserError, match=r"complex.*gains.*view_as_real"):
        trainer.fit(CONFIG, **points(model))
