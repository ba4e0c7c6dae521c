"""Which classes, labels or values a model does worst on, in a sentence."""

import json

from trainer.tracking.logged_run import LoggedRun, is_finite
from trainer.tracking.validation import Validation, by_class, class_name

_NAMED, _LONGEST_NAME = 3, 48


def weakest(run: LoggedRun) -> list[str]:
    if not (validation := run.validation):
        return []
    if validation.confusion:
        return _of_classes(validation, run.noun)
    is_tagging = validation.kind == "multilabel"
    key, title, form = ("average_precision", "average precision", ".1%") if is_tagging else ("r2", "R²", ".3f")
    scores = {name: own[key] for name, own in validation.per_class.items() if is_finite(own.get(key))}
    if len(set(scores.values())) < 2:
        return []
    lowest = sorted(scores, key=scores.__getitem__)[: min(_NAMED, len(scores) - 1)]
    listed = _listed([f"{_quoted(name)} ({scores[name]:{form}})" for name in lowest])
    return [f"The {title} is lowest for {listed}."]


def _of_classes(validation: Validation, noun: str) -> list[str]:
    classes = validation.classes
    figures = by_class(validation.confusion, classes)
    mistakes = sorted((count, -other, label) for label, other, count in validation.confusion if label != other)
    most_taken_for = {label: (-other, count) for count, other, label in mistakes}  # of equals, the first class
    if not most_taken_for:
        return [f"No class fails: every validation {noun} is right."]

    def described(label: int) -> str:
        own, (predicted, count) = figures[classes[label]], most_taken_for[label]
        right = f"{round(own['recall'] * own['samples']):,} of {own['samples']:,} right"
        return f"{_quoted(classes[label])} ({right}, {count:,} taken for {_quoted(class_name(classes, predicted))})"

    ranked = sorted(most_taken_for, key=lambda n: (figures[classes[n]]["recall"], -figures[classes[n]]["samples"], n))
    start = "The weakest classes are" if len(ranked) > 1 else "The only class with mistakes is"
    never = sum(own["recall"] == 0 for own in figures.values())
    more = [f"In all, {never:,} of the {len(classes):,} classes are never right."] if never > _NAMED else []
    return [f"{start} {_listed(list(map(described, ranked[:_NAMED])))}.", *more]


def _quoted(name: str) -> str:
    """A name may be a number, or hold a comma or a line break."""
    return json.dumps(name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}...", ensure_ascii=False)


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
