"""What the terminal and the report say of a run, from numbers that are made up for each case."""

import subprocess
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score, confusion_matrix, recall_score

from trainer import load_config
from trainer.config import flattened
from trainer.config.plan import make_plan
from trainer.tracking.choices import Choices
from trainer.tracking.learning import learning
from trainer.tracking.logged_run import LoggedRun
from trainer.tracking.next_commands import next_commands
from trainer.tracking.timing import Pace, duration, time_taken
from trainer.tracking.validation import Validation
from trainer.tracking.weakest import weakest
from trainer.utils.shell import shell_word

CONFIG = flattened(load_config("data.source=photos", "train.epochs=4"))


def run_of(curves=None, validation=None, summary=None, config=None, location="runs/a"):
    """Each curve has a value at every tenth step."""
    values = zip(*(curves or {}).values(), strict=True)
    rows = [{"step": 10 * number, **dict(zip(curves, own, strict=True))} for number, own in enumerate(values, 1)]
    summary = {"steps": 10 * len(rows)} | (summary or {})
    return LoggedRun(location, rows, summary, CONFIG | (config or {}), {}, validation)


def classified(labels, predicted):
    confusion = [(int(a), int(b), count) for (a, b), count in Counter(zip(labels, predicted, strict=True)).items()]
    return Validation(step=1, classes=list("abcde")[: max(labels) + 1], confusion=confusion, mistakes=[])


def test_the_score_the_guess_and_the_weakest_classes_are_those_of_scikit_learn():
    draws = np.random.default_rng(0)
    labels = draws.choice(5, 900, p=[0.4, 0.3, 0.1, 0.1, 0.1])
    predicted = np.where(draws.random(900) < 0.95 - 0.1 * labels, labels, draws.choice(5, 900))
    run = run_of(validation=classified(labels, predicted))
    guess = DummyClassifier(strategy="most_frequent").fit(labels, labels).score(labels, labels)
    assert learning(run) == [
        f"The model does better than guessing: it gets {accuracy_score(labels, predicted):.1%} of 900 validation "
        f"images right, and always naming the most common class gets {guess:.1%}."
    ]
    matrix, expected = confusion_matrix(labels, predicted), []
    for label in recall_score(labels, predicted, average=None).argsort()[:3]:
        other = np.where(np.arange(5) == label, 0, matrix[label]).argmax()
        counts = f"{matrix[label, label]} of {matrix[label].sum()} right, {matrix[label, other]}"
        expected.append(f'"{"abcde"[label]}" ({counts} taken for "{"abcde"[other]}")')
    assert weakest(run) == ["The weakest classes are {}, {} and {}.".format(*expected)]


def test_random_answers_are_seldom_called_better_than_guessing():
    draws = np.random.default_rng(0)
    runs = (run_of(validation=classified(np.arange(30) % 3, draws.choice(3, 30))) for _ in range(400))
    assert sum("does better" in learning(run)[0] for run in runs) < 0.05 * 400


def test_a_high_accuracy_on_uneven_classes_is_no_success_but_finding_the_rare_class_is():
    labels = [0] * 95 + [1] * 5
    said = " ".join(learning(run_of(validation=classified(labels, [0] * 100))))
    assert "no better than guessing" in said and "the same class" in said and "train.epochs=8" in said
    [said] = learning(run_of(validation=classified(labels, [0] * 87 + [1] * 13)))
    assert "does better than guessing: its mean recall is 95.8%" in said and "92.0%" in said


FALLING = [2.0, 1.0, 0.5, 0.2]


@pytest.mark.parametrize(
    ("curves", "said", "unsaid"),
    [
        ({"train/loss": FALLING, "val/loss": [2, 1.5, 1.2, 1]}, "still improving", "overfitting"),
        ({"train/loss": FALLING, "val/loss": [2, 1.2, 1, 0.999]}, "no clear change", "longer"),
        ({"train/loss": FALLING, "val/loss": [2, 1, 1.2, 1.5]}, "overfitting: after step 20", "longer"),
        ({"train/loss": [2, 1, 2, 3], "val/loss": [2, 1, 2, 3]}, "got worse", "overfitting"),
        (
            {"train/loss": FALLING, "val/loss": [2, 1, 1.2, 1.5], "val/top1": [0.5, 0.6, 0.7, 0.8]},
            "was 70.0% at step 30 and 80.0% at step 40",
            "overfitting",
        ),
        ({"val/loss": [2, 1.9], "val/top1": [0.8, 0.85], "val/samples": [20, 20]}, "no clear change", "longer"),
        ({"val/loss": [2, 1], "val/top1": [0.8, 0.85], "val/samples": [20, 20]}, "improving: val/loss", "top1"),
        ({"val/loss": [2, 1]}, "1 at step 20. A longer run", "still"),
        ({"val/loss": [2, 0.1, 0.002, 0.003]}, "no clear change", "worse"),
        ({"train/loss": FALLING}, "training loss fell from 2 at step 10 to 0.2 at step 40", "is learning"),
        ({"train/loss": [2, 1.5, 2.4, 1.9]}, "no clear fall", "fell"),
        ({"train/loss": [None, 2], "val/loss": [None, float("nan")]}, "only once", "fell"),
    ],
)
def test_the_trend_is_named_only_where_the_curves_show_it(curves, said, unsaid):
    text = " ".join(learning(run_of(curves)))
    assert said in text and unsaid not in text


def test_other_tasks_are_compared_with_their_own_guess():
    def of(kind, per_class, summary):
        own = Validation(step=1, classes=[], confusion=[], mistakes=[], kind=kind, samples=100, per_class=per_class)
        return " ".join(learning(run := run_of(validation=own, summary=summary)) + weakest(run))

    tags = {"x": {"samples": 10, "average_precision": 0.4}, "y": {"samples": 30, "average_precision": 0.8}}
    assert "about 20.0%" in (said := of("multilabel", tags, {"val_map": 0.6})) and '"x" (40.0%)' in said
    assert "no better than guessing: R² is -0.200" in of("regression", {"x": {"r2": -0.2}}, {"val_r2": -0.2})
    pairs = run_of(summary={"val_accuracy": 0.6, "val_samples": 10}, config={"task.kind": "preference"})
    assert "not clearly better" in learning(pairs)[0]


def test_the_time_left_leaves_out_the_first_step_and_counts_the_validations_to_come():
    plan = make_plan(load_config("train.steps=25", "eval.every_steps=10"), 1000, 1)
    pace = Pace(plan, 0, iter([100, *range(102, 120, 2), 125]).__next__)
    pace.stepped(1)
    assert pace.seconds_left() is None and not pace.is_steady
    for step in range(2, 11):
        pace.stepped(step)
    assert pace.seconds_left() == 15 * 2 and pace.is_steady
    pace.validated()
    assert pace.seconds_left() == 15 * 2 + 2 * 7


def test_durations_are_given_in_words():
    expected = ["1 second", "45 seconds", "10 minutes", "2.5 hours", "30 hours", "3 days"]
    assert list(map(duration, (0.2, 45, 600, 9000, 108_000, 259_200))) == expected
    run = run_of({"step_seconds": [1, 2], "hours_left": [1, 0.5]})
    assert time_taken(run) == ["The 20 steps took 30 seconds, without start-up and validation."]
    assert "30 minutes" in time_taken(replace(run, summary=None))[1]


@pytest.mark.parametrize("word", ["a b", "it's $HOME; *", "é\n\x1b[2J'\\", "\u202e1", ""])
def test_a_printed_word_reaches_a_command_as_it_was(word):
    assert shell_word(word).isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf %s {shell_word(word)}"]).decode() == word


def test_the_next_commands_suit_the_run():
    text = {"data.modality": "text", "task.kind": "language_model", "lora.rank": 8}
    assert list(next_commands(run_of(config=text, location="s3://b/my run")).values()) == [
        "trainer predict 's3://b/my run' 'Your prompt'",
        "trainer export 's3://b/my run' --format hf --merge --out my-run-hf",
        "trainer runs s3://b",
    ]
    best = {"best": {"metric": "val/loss", "mode": "min", "value": 1, "step": 10}}
    assert next_commands(run_of({"val/loss": [1, 2]}, summary=best))["Export it"].endswith("a.onnx --weights best")
    assert next_commands(run_of({"val/loss": [1, 1]}, summary=best))["Export it"].endswith("a.onnx")
    from_python = replace(run_of(), choices=Choices(main={}, automatic={}, own_objects=["model"]))
    assert next_commands(from_python) == {"Compare runs": "trainer runs"}
