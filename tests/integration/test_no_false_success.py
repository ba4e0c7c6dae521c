"""No success without training, no score of a partly random model, and no state that is lost or carried over."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from support.groups import in_group
from support.images import save
from support.runs import answer, cut_at, difference, in_this_process, weights
from trainer.errors import RunError, UserError

DATA = TensorDataset(torch.linspace(-1, 1, 128).view(32, 4), torch.arange(32) % 3)
SHORT = {"train": {"steps": 8, "batch_size": 8}, "checkpoint.every_steps": 4, "run.dir": "run"}


def seeded(kind=nn.Linear):
    torch.manual_seed(0)
    return kind(4, 3)


class Overflowing(nn.Linear):
    def forward(self, x):
        if (outputs := super().forward(x)).requires_grad:
            outputs.register_hook(lambda gradient: gradient * float("inf"))
        return outputs


@pytest.mark.parametrize(("steps", "message"), [(8, "All 8 steps were skipped"), (400, "By step 36")])
@pytest.mark.parametrize("strategy", ["auto", "zero2", "fsdp"])
def test_an_fp16_run_whose_steps_are_all_skipped_fails_also_when_it_is_started_again(steps, message, strategy):
    def fail():
        for _ in range(2):
            with pytest.raises(RunError, match=message):
                settings = "backend.precision=fp16", f"train.steps={steps}", f"backend.strategy={strategy}"
                trainer.fit(SHORT, settings, model=seeded(Overflowing), train_data=DATA)

    in_group(1 if strategy == "auto" else 2, fail)
    assert not Path("run/summary.json").exists()


def test_a_run_whose_labels_are_all_ignored_fails():
    with pytest.raises(RunError, match="no term in any of the 8 steps"):
        trainer.fit(SHORT, model=seeded(), train_data=TensorDataset(DATA.tensors[0], torch.full((32,), -100)))


@pytest.fixture(scope="module")
def trained(pictures, tmp_path_factory):
    settings = [f"data.source={pictures}", "model.name=mlp", "train.steps=2", "train.batch_size=8"]
    return trainer.fit(settings, f"run.dir={tmp_path_factory.mktemp('trained')}").dir


@pytest.mark.parametrize("fault", ["lacks a layer", "has another shape", "has a layer more"])
def test_weights_that_are_not_the_whole_models_are_not_scored(trained, pictures, fault):
    tensors = weights(trained)
    last = max(name for name in tensors if name.endswith("weight"))
    changed = {"has another shape": {last: torch.zeros(5, 128)}, "has a layer more": {"9.weight": torch.zeros(3, 3)}}
    save_file(
        tensors | changed[fault] if fault in changed else {k: v for k, v in tensors.items() if k != last},
        "w.safetensors",
    )
    keys = ["model.name=mlp", f"data.source={pictures}", "data.image_size=12", "data.mean=0.5", "data.std=0.2"]
    for words in (["eval"], ["predict", f"{pictures}/val"], ["export", "--out", "w.onnx"]):
        status, output, errors = in_this_process(words[0], "w.safetensors", *words[1:], *keys)
        assert (status, output) == (2, "") and "Check the model's name and args" in errors
    with pytest.raises(UserError, match="Check the model's name and args"):
        trainer.evaluate(keys, "model.weights=w.safetensors")


def test_evaluate_refuses_a_head_for_other_classes(trained, pictures):
    for path in Path(pictures, "train").glob("*/*.png"):
        (other := Path("set", path.parent.name.upper(), path.name)).parent.mkdir(parents=True, exist_ok=True)
        other.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(UserError, match="is for the classes ant, bee, cow, and the data has ANT"):
        trainer.evaluate("data.source=set", "model.name=mlp", f"model.weights={trained}")


def test_predict_fails_if_any_image_got_no_label_unless_it_is_told_otherwise(trained, pictures):
    Path("broken.png").write_bytes(b"broken")
    words = "predict", trained, f"{pictures}/val/ant/000.png", "broken.png"
    (status, output, _), (lenient, same, _) = in_this_process(*words), in_this_process(*words, "--no-strict")
    assert (status, lenient) == (2, 0) and output == same and len(output.splitlines()) == 2


class Drawing:
    def __init__(self):
        self.drawn = []

    def on_step(self, run):
        self.drawn.append((torch.rand(()).item(), random.random(), np.random.rand()))  # noqa: NPY002
        torch.manual_seed(1)

    on_start = on_step


def test_a_callbacks_draws_leave_the_run_as_it_is_and_follow_from_the_step():
    def run(name, micro, callbacks):
        model = nn.Sequential(nn.Dropout(0.0 if micro < 8 else 0.2), seeded())
        settings = f"run.dir={name}", f"train.micro_batch_size={micro}"
        return trainer.fit(SHORT, settings, model=model, train_data=DATA, callbacks=callbacks).dir

    whole, halves = Drawing(), Drawing()
    assert difference(run("with", 8, [whole]), run("without", 8, [])) == 0
    run("halves", 4, [halves])
    assert whole.drawn == halves.drawn and len(set(whole.drawn)) == 9


class Impatient:
    steps = 0

    def on_step(self, run):
        self.steps += 1
        if self.steps >= 3:
            run.stop()


class ImpatientWithState(Impatient):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("kind", [Impatient, ImpatientWithState])
def test_one_folds_state_does_not_reach_the_next(pictures, kind):
    settings = [f"data.source={pictures}", "model.name=mlp", "data.folds=3", "log.report=false"]
    assert [fold["steps"] for fold in trainer.fit(SHORT, settings, callbacks=[kind()]).summary["folds"]] == [3, 3, 3]


class Annealing(nn.Linear):
    passes = 0

    def forward(self, x):
        self.passes += self.training
        return super().forward(x) * (1 + self.passes)

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"]


def test_a_modules_extra_state_is_in_the_checkpoint_and_in_the_weights():
    def fit(folder):
        return trainer.fit(SHORT, f"run.dir={folder}", model=seeded(Annealing), train_data=DATA, val_data=DATA)

    expected = fit("run").summary["val_loss"]
    assert fit(cut_at(4, "run", "resumed")).model.passes == fit("run").model.passes == 8
    assert difference("run", "resumed") == 0
    for location, passes in (("run", 8), ("run/checkpoints/step-00000004", 4)):
        assert trainer.load(location, model=Annealing(4, 3)).model.passes == passes
    scored = trainer.evaluate("model.weights=run", model=Annealing(4, 3), val_data=DATA)
    assert scored["val_loss"] == pytest.approx(expected)


class WithGenerator:
    def __init__(self, generator, draw):
        self.transform = {"generator": generator, "draw": draw}

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index][0] + float(self.transform["draw"](self.transform["generator"])), DATA[index][1]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, np.random.Generator.random),
        (np.random.RandomState, np.random.RandomState.rand),
        (random.Random, random.Random.random),
        (torch.Generator, lambda generator: torch.rand((), generator=generator)),
    ],
)
def test_a_datasets_own_generator_is_seeded_so_that_a_resume_is_the_same_run(make, draw):
    trainer.fit(SHORT, model=seeded(), train_data=WithGenerator(make(), draw))
    trainer.fit(SHORT, f"run.dir={cut_at(4, 'run', 'resumed')}", model=seeded(), train_data=WithGenerator(make(), draw))
    assert difference("run", "resumed") == 0


def test_a_plain_state_dict_is_refused_where_the_order_of_its_classes_is_in_doubt():
    for value, name in enumerate(("1", "2", "10")):
        save(Path(f"set/{name}/a.png"), np.eye(3, dtype=np.uint8)[None, [value]] * 255)
    # Each output is one colour, in the order that ImageFolder gives the folders.
    torch.save({"1.weight": torch.eye(3)[[0, 2, 1]]}, "plain.pt")
    keys = [
        "model.name=mlp",
        "model.args={hidden: [], head_bias: false}",
        "data.image_size=1",
        "data.mean=0",
        "data.std=1",
    ]
    status, _, errors = in_this_process("eval", "plain.pt", "data.source=set", *keys)
    assert status == 2 and "1, 10, 2 for ImageFolder" in errors
    assert answer("eval", "plain.pt", "data.source=set", *keys, "data.numbered_classes=[1,10,2]")["val_top1"] == 1


def test_a_loss_that_counts_its_calls_is_called_by_training_alone():
    calls = []

    def loss(outputs, labels):
        calls.append(len(labels))
        return nn.functional.cross_entropy(outputs, labels)

    trainer.fit(SHORT, model=seeded(), train_data=DATA, loss=loss)
    assert calls == [8] * 8
