"""Whole-set metrics, and the user's optimizer, scheduler, callbacks and streams, on every backend."""

from pathlib import Path

import datasets
import pytest
import torch
import torchmetrics
from sklearn import metrics as sk
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import IterableDataset, TensorDataset
from torchmetrics import classification as tm

import trainer
from support.groups import in_group
from support.nets import with_normalised_steps
from support.runs import cut_at, difference, rows, summary, untimed_rows

DRAWS = torch.Generator().manual_seed(0)
X = torch.randn(117, 5, generator=DRAWS)
Y = (X[:, :4] + torch.randn(117, 4, generator=DRAWS)).argmax(1)
ORDER = 16 + Y[16:].argsort()
TRAIN, VAL = TensorDataset(X[:16], Y[:16]), TensorDataset(X[ORDER], Y[ORDER])
CONFIG = {
    "train": {"steps": 8, "batch_size": 16, "micro_batch_size": 4},
    "backend": {"precision": "fp32", "device": "cpu"},
    "log": {"every_steps": 2, "report": False},
    "eval.every_steps": 2,
    "checkpoint": {"every_steps": 4, "keep": 9},
}
LAYOUTS = [("auto", 1), ("ddp", 2), ("zero1", 2), ("zero2", 2), ("zero3", 2), ("fsdp", 2)]


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 4))


def fit(processes, *overrides, **objects):
    objects = {"train_data": TRAIN, "val_data": VAL} | objects
    return Path(in_group(processes, lambda: trainer.fit(CONFIG, *overrides, **{"model": net()} | objects).dir))


def trained(folder):
    return trainer.load(folder, model=net()).model


@pytest.mark.parametrize(("processes", "batch"), [(1, 7), (3, 7), (3, 60)])
@pytest.mark.slow
def test_metrics_equal_scikit_learns_on_a_set_that_is_sorted_by_class(processes, batch):
    group = torchmetrics.MetricCollection({"kappa": tm.MulticlassCohenKappa(4), "auc": tm.MulticlassAUROC(4)})
    metrics = {"f1": tm.MulticlassF1Score(4), "recall": tm.MulticlassRecall(4, average=None), "group": group}
    folder = fit(processes, f"eval.batch_size={batch}", "checkpoint.best=val/f1", metrics=metrics)
    scores, labels, found = trained(folder)(X[ORDER]).softmax(1).detach(), Y[ORDER], summary(folder)
    expected = {
        "val_f1": sk.f1_score(labels, scores.argmax(1), average="macro"),
        "val_kappa": sk.cohen_kappa_score(labels, scores.argmax(1)),
        "val_auc": sk.roc_auc_score(labels, scores, multi_class="ovr"),
        "val_recall_2": sk.recall_score(labels, scores.argmax(1), average=None)[2],
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert (found["best"]["mode"], found["best"]["value"]) == ("max", max(row["val/f1"] for row in rows(folder)))
    assert metrics["f1"].update_count == 0


@pytest.mark.parametrize(("strategy", "processes"), [("auto", 1), ("zero3", 3)])
def test_evaluate_scores_named_sets_and_writes_nothing(strategy, processes):
    torch.manual_seed(0)
    model, sets = nn.Linear(5, 1).requires_grad_(False), {"few": slice(2), "all": slice(None)}
    val = {name: TensorDataset(X[part], X[part, :1]) for name, part in sets.items()}
    metrics = {"r": torchmetrics.PearsonCorrCoef(), "mae": lambda outputs, targets: (outputs - targets).abs()}
    settings = [f"backend.strategy={strategy}", "eval.batch_size=9"]
    found = in_group(
        processes, lambda: trainer.evaluate(settings, model=model, val_data=val, loss=nn.MSELoss(), metrics=metrics)
    )
    for name, part in sets.items():
        pair = torch.cat([X[part, :1], model(X[part])], 1).T
        expected = [
            sk.mean_squared_error(*pair),
            sk.mean_absolute_error(*pair),
            pair.corrcoef()[0, 1].item(),
            len(pair.T),
        ]
        assert [found[f"val_{name}_{key}"] for key in ("loss", "mae", "r", "samples")] == pytest.approx(
            expected, abs=1e-6
        )
    assert not list(Path().iterdir()) and not model.weight.requires_grad


def test_evaluate_gives_no_accuracy_for_a_regression_and_takes_a_model_in_bf16():
    model, val = nn.Linear(5, 1).bfloat16(), TensorDataset(X, X[:, 0])
    found = trainer.evaluate(model=model, val_data=val, metrics={"r2": torchmetrics.R2Score()})
    expected = sk.r2_score(X[:, 0], model(X.bfloat16()).float().detach())
    assert found == {"val_r2": pytest.approx(expected, abs=1e-2), "val_samples": 117}


def test_the_first_named_set_picks_the_best_checkpoint():
    found = summary(fit(1, "ema.decay=0.5", val_data={"new": VAL, "seen": TRAIN}))
    assert found["best"]["metric"] == "val/new/top1" and found["val_seen_loss"] < found["val_new_loss"]
    assert (found["val_samples"], found["val_seen_samples"]) == (117, 16) and "val_ema_seen_loss" in found


def grouped(model):
    groups = [{"params": model[0].parameters(), "lr": 0.003, "name": "body"}, {"params": model[2].parameters()}]
    return torch.optim.AdamW([*groups, {"params": []}], lr=0.03, eps=1e-5, weight_decay=0.1)


class Signum(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.5)
                parameter -= group["lr"] * (10 * mean).tanh()


OWN = {
    "cycle": (grouped, lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, [0.01, 0.05, 1], total_steps=steps)),
    "plateau": (
        Signum,
        lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.5),
    ),
}


@pytest.mark.parametrize(("strategy", "processes"), LAYOUTS)
@pytest.mark.parametrize("kind", OWN)
@pytest.mark.slow
def test_an_optimizer_and_a_scheduler_follow_a_plain_loop_and_resume_elsewhere(kind, strategy, processes):
    optimizer = OWN[kind][0](model := net())
    scheduler, rates = OWN[kind][1](optimizer, 8), []
    for step in range(1, 9):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(X[:16]), Y[:16]).backward()
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
        if kind == "cycle":
            scheduler.step()
        elif step % 2 == 0:
            scheduler.step(nn.functional.cross_entropy(model(X[ORDER]), Y[ORDER]).item())
    objects = dict(zip(("optimizer", "scheduler"), OWN[kind], strict=True))
    folder = fit(processes, f"backend.strategy={strategy}", **objects)
    assert difference(folder, model.state_dict()) < 1e-5
    assert [row["lr"] for row in rows(folder)] == pytest.approx(rates[1::2]) and len(set(rates)) > 2
    assert difference(folder, fit(1, f"run.dir={cut_at(4, folder, 'cut')}", **objects)) < 1e-5


def test_the_configs_schedule_moves_every_group_and_a_changed_optimizer_is_no_resume(messages):
    ours = fit(1, "run.dir=own", optimizer=lambda model: torch.optim.SGD(model[2].parameters(), 0.3))
    assert difference(ours, fit(1, "optim.lr=0.3", "optim.momentum=0", "model.freeze=backbone")) < 1e-7
    assert "not in your optimizer, and are now frozen: 0.weight, 0.bias" in messages.text
    with pytest.raises(trainer.UserError, match=r"the optimizer: SGD .*0\.3.* -> SGD .*0\.2"):
        fit(1, "run.dir=own", optimizer=lambda model: torch.optim.SGD(model[2].parameters(), 0.2))


class Watching:
    def __init__(self):
        self.state = {"steps": [], "sum": torch.zeros(())}

    def on_step(self, run):
        self.state["steps"].append(run.step)
        with run.full_model() as model:
            assert type(model) is nn.Sequential and not model[0]._forward_pre_hooks
            self.state["sum"] += model.eval()(X[:3]).sum().detach()
        run.log({"so_far": self.state["sum"]})
        if run.step == 7 and run.is_main:
            run.stop()

    def on_eval(self, run):
        run.log({"val/twice": 2 * run.metrics["val/loss"]})

    def on_end(self, run):
        with run.full_model() as model:
            run.log({"steps_seen": sum(self.state["steps"]), "last_bias": model[2].bias[3]})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize(("strategy", "processes"), LAYOUTS)
def test_a_callback_reads_the_model_logs_stops_and_resumes(strategy, processes):
    folder = fit(processes, f"backend.strategy={strategy}", callbacks=[Watching()])
    found, logged = summary(folder), rows(folder)
    assert (found["steps"], found["stopped_early"], found["steps_seen"]) == (7, True, 28)
    assert found["last_bias"] == trained(folder)[2].bias[3] and found["val_twice"] == 2 * found["val_loss"]
    assert [row["step"] for row in logged] == [1, 2, 3, 4, 5, 6, 7]
    assert logged[6]["so_far"] - logged[5]["so_far"] == pytest.approx(trained(folder)(X[:3]).sum().item(), abs=1e-5)
    assert difference(folder, fit(1, "train.steps=7", "schedule.end_step=8")) < 1e-5

    resumed = fit(1, f"run.dir={cut_at(4, folder, 'cut')}", callbacks=[Watching()])
    assert untimed_rows(resumed) == [pytest.approx(row, abs=1e-5) for row in untimed_rows(folder)]
    assert summary(resumed)["steps_seen"] == 28


class ScoringOnMain:
    def on_eval(self, run):
        if run.is_main:
            run.log({"val/loss": abs(run.step - 4)})


def test_a_value_that_the_first_process_alone_logs_chooses_the_best_checkpoint():
    found = summary(fit(2, "checkpoint.best=val/loss", callbacks=[ScoringOnMain()]))
    assert (found["best"]["step"], found["best"]["value"]) == (4, 0)


class Noisy(IterableDataset):
    def __iter__(self):
        for index in torch.randperm(37).tolist():
            yield X[index] + 0.1 * torch.randn(5), Y[index]


def streamed():
    table = datasets.Dataset.from_dict({"input": X[:37].tolist(), "label": Y[:37].tolist(), "note": ["unused"] * 37})
    return table.to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=5)


@pytest.mark.parametrize("make", [Noisy, streamed])
def test_a_stream_gives_the_same_run_on_any_layout_and_resumes_exactly(make):
    alone = fit(1, train_data=make(), val_data=make())
    assert summary(alone)["val_samples"] == 37 and "images_per_second" not in summary(alone)
    assert difference(alone, fit(3, "backend/zero3", train_data=make(), val_data=None)) < 1e-5
    resumed = fit(1, f"run.dir={cut_at(4, alone, 'cut')}", "data.workers=2", train_data=make(), val_data=make())
    assert difference(alone, resumed) == 0


def test_a_stream_is_read_in_its_own_order_pass_after_pass():
    stream, seen = streamed(), []
    fit(
        1, train_data=stream, val_data=None, loss=lambda outputs, labels: seen.append(labels) or outputs.square().mean()
    )
    expected = []
    for epoch in range(4):
        stream.set_epoch(epoch)
        expected += [row["label"] for row in stream]
    assert torch.cat(seen).tolist() == expected[:128]


def test_a_stream_that_splits_itself_by_rank_is_refused():
    class Split(IterableDataset):
        def __iter__(self):
            return iter(list(zip(X, Y, strict=True))[torch.distributed.get_rank() :: 2])

    def work():
        with pytest.raises(trainer.UserError, match="gives each process other samples"):
            trainer.fit(CONFIG, model=net(), train_data=Split())

    in_group(2, work)


class Changing:
    def on_step(self, run):
        with run.full_model() as model, torch.no_grad():
            model[0].weight.mul_(2)


class Unsaveable(Watching):
    def state_dict(self):
        return {"model": net()}


class FromLightning:
    def on_train_start(self, *_): ...


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        ([], {"loss": "model", "model": nn.Bilinear(5, 5, 1)}, r"fails on inputs \(float32\[2, 5\], int64\[2\]\)"),
        ([], {"loss": lambda outputs, y: outputs.sum().item()}, "The loss is a float, with no gradient"),
        ([], {"loss": nn.BCELoss()}, r"fails on the outputs float32\[4, 4\] with the targets int64\[4\]"),
        ([], {"model": nn.Linear(5, 1)}, "needs a score for each of several classes"),
        ([], {"loss": "mse"}, 'Pass a function of the outputs and the targets, or "model"'),
        ([], {"count": lambda targets: targets > 0}, r"count gave bool\[4\]"),
        ([], {"train_data": [{"input": [1.0] * n} for n in range(1, 17)], "val_data": None}, "cannot be stacked"),
        ([], {"train_data": [(1, 2, 3)] * 16}, r"A batch is \(int64\[\d+\], int64"),
        ([], {"train_data": iter(TRAIN)}, "one whose __iter__ starts it anew"),
        (["train.epochs=2"], {"train_data": Noisy()}, "set train.steps for train.epochs"),
        ([], {"metrics": {"f1": tm.MulticlassF1Score(9)}}, r"f1 refuses the outputs float32\[2, 4\]"),
        ([], {"metrics": {"all": tm.MulticlassConfusionMatrix(4)}}, "a log takes numbers"),
        ([], {"optimizer": torch.optim.SGD(net().parameters())}, "optimizer is a SGD. Pass a function"),
        ([], {"optimizer": lambda _: torch.optim.SGD(net().parameters())}, "parameters of another model"),
        (["backend/fsdp"], with_normalised_steps(), "Normalised needs all tensors in one process"),
        ([], {"scheduler": lambda *_: 0.1}, "scheduler gave a float"),
        ([], {"scheduler": OWN["plateau"][1], "val_data": None}, "Give the run validation data"),
        ([], {"callbacks": [FromLightning()]}, "has on_train_start, which is never called"),
        ([], {"callbacks": [Unsaveable()]}, "holds more than a checkpoint can"),
        ([], {"callbacks": [Changing()]}, "changed within full_model"),
        (["log.trackers=[tensorbord]"], {}, "Did you mean tensorboard"),
        (["task.factory=os:getcwd"], {}, "gave a str. It must give a dict"),
        (["task.factory=support.language:gpt2", "task.args.width=3"], {}, "task.args do not fit"),
    ],
)
def test_what_cannot_work_gets_one_message(overrides, objects, message):
    with pytest.raises(trainer.UserError, match=message):
        fit(1, *overrides, **objects)


def test_tensorboard_gets_each_row_once_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cut = cut_at(4, fit(1, "log.trackers=[tensorboard]"), "cut")
    folder = fit(1, "log.trackers=tensorboard", f"run.dir={cut}")
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("val/loss")
    assert [(event.step, event.value) for event in events] == [
        (row["step"], pytest.approx(row["val/loss"])) for row in rows(folder)
    ]
