"""Whether a run is learning, in a few sentences that claim no more than its numbers show."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from trainer.tracking.logged_run import LoggedRun, is_finite
from trainer.tracking.validation import Validation, by_class

_STANDARD_ERRORS = 2.0  # by which a score must beat guessing
_NOTABLE_SHARE = 0.02  # of a value, for a change in it to be spoken of
_CLEAR_SHARE = 0.1  # the same for a rise of the validation loss, and for the training loss, whose batches differ
_LEAST_GAIN_IN_ACCURACY, _LEAST_RISE_IN_LOSS = 0.005, 0.02
_LAST_PART = 0.25  # of the run, over which it is judged to be still improving


class Verdict(NamedTuple):
    text: str
    has_learnt: bool | None  # None where the numbers cannot tell


def learning(run: LoggedRun) -> list[str]:
    """Compares the run with guessing, or else with its own start, and then says where it was heading."""
    if run.config.get("quantize.mode") == "calibration":  # it trains nothing
        return []
    compared = _against_guessing(run)
    if not (verdict := compared or _against_the_start(run)):
        return []
    if overfitting := _overfitting(run):
        return [verdict.text, overfitting]
    if verdict.has_learnt is False:
        return [verdict.text, f"Try a longer run ({_longer(run)}) or another optim.lr, and check the labels."]
    if not compared and (metric := _watched(run)[0]) == _validation_loss(run) and len(run.curve(metric)) == 2:
        # The verdict has given both values, and a trend would only repeat them.
        may_go_on = verdict.has_learnt and run.summary and not run.summary.get("stopped_early")
        return [verdict.text, *[f"A longer run may do better ({_longer(run)})."] * bool(may_go_on)]
    return [verdict.text, *filter(None, [_trend(run)])]


def _against_guessing(run: LoggedRun) -> Verdict | None:
    validation, summary = run.validation, run.summary or {}
    if validation and validation.confusion:
        return _of_classes(validation, run.noun)
    if run.config.get("task.kind") == "preference" and is_finite(share := summary.get("val_accuracy")):
        pairs = summary["val_samples"]
        found = (
            f"training favoured the chosen answer in {share:.1%} of {pairs:,} validation pairs, and chance gives 50%."
        )
        return _verdict(share, 0.5, 0.5 / math.sqrt(max(1, pairs)), found)
    if not (validation and validation.samples):
        return None
    # Neither of these has a simple standard error, so that of a share or a correlation stands in.
    where, error = f"on {validation.samples:,} validation {run.noun}s", 1 / math.sqrt(validation.samples)
    if validation.kind == "regression" and is_finite(r2 := summary.get("val_r2")):
        found = f"R² is {r2:.3f} {where}, and always answering the mean gives 0."
        return _verdict(math.copysign(math.sqrt(abs(r2)), r2), 0, error, found)
    counts = [own["samples"] for own in validation.per_class.values() if own.get("samples")]
    if validation.kind == "multilabel" and counts and is_finite(score := summary.get("val_map")):
        chance = fmean(counts) / validation.samples
        found = f"the mean average precision is {score:.1%} {where}, and random scores give about {chance:.1%}."
        return _verdict(score, chance, error / 2, found)
    return None


def _of_classes(validation: Validation, noun: str) -> Verdict:
    classes = [own for own in by_class(validation.confusion, validation.classes).values() if own["samples"]]
    samples = sum(own["samples"] for own in classes)
    right = sum(count for label, predicted, count in validation.confusion if label == predicted)
    common = max(own["samples"] for own in classes) / samples
    found = f"it gets {right / samples:.1%} of {samples:,} validation {noun}s right, and always naming "
    found += f"the most common class gets {common:.1%}."
    verdict = _verdict(right / samples, common, math.sqrt(common * (1 - common) / samples), found)
    if verdict.has_learnt or len(classes) < 2:
        return verdict
    # Where one class is most of the data, a model that finds the rare ones may still have the lower accuracy.
    recall, chance = fmean(own["recall"] for own in classes), 1 / len(classes)
    error = math.sqrt(sum(chance * (1 - chance) / own["samples"] for own in classes)) / len(classes)
    if recall - chance > _STANDARD_ERRORS * error:
        balanced = f"its mean recall is {recall:.1%}, and chance gives {chance:.1%}. However, {found}"
        return _verdict(recall, chance, error, balanced)
    if len({predicted for _, predicted, _ in validation.confusion}) == 1:
        return Verdict(f"{verdict.text} It gives every {noun} the same class.", False)
    return verdict


def _verdict(score: float, guessing: float, standard_error: float, found: str) -> Verdict:
    if score - guessing > _STANDARD_ERRORS * standard_error:
        return Verdict(f"The model does better than guessing: {found}", True)
    degree = "is not clearly" if score > guessing else "does no"
    return Verdict(f"The model {degree} better than guessing: {found}", False)


def _against_the_start(run: LoggedRun) -> Verdict | None:
    key = _validation_loss(run)
    is_validated = len(run.curve(key)) > 1
    if not (curve := run.curve(key if is_validated else "train/loss")):
        return None
    if len(curve) == 1:
        return Verdict("The loss was logged only once, which shows no trend. log.every_steps=1 logs each step.", None)
    (first, *_, last), losses = curve, list(curve.values())
    span = f"from {curve[first]:.4g} at step {first:,} to {curve[last]:.4g} at step {last:,}"
    if is_validated:
        if losses[0] - losses[-1] > _NOTABLE_SHARE * abs(losses[0]):
            return Verdict(f"The model is learning: the validation loss fell {span}.", True)
        # Most of what a fine-tuning learns may come before its first validation.
        return Verdict(f"The validation loss went {span}, which is no clear fall.", None)
    unseen = "One validation shows no trend, and a lower eval.every_steps gives more."
    unseen = unseen if run.curve(key) else "No validation loss shows whether that holds for new data."
    third = math.ceil(len(losses) / 3)
    early, late = fmean(losses[:third]), fmean(losses[-third:])
    if _fell_clearly(early, late) and max(losses[-third:]) < losses[0]:
        return Verdict(f"The training loss fell {span}. {unseen}", True)
    return Verdict(f"The training loss went {span}, which is no clear fall.", None)


def _fell_clearly(before: float, after: float) -> bool:
    return before - after > _CLEAR_SHARE * abs(before)


def _validation_loss(run: LoggedRun) -> str:
    """Of several validation sets, the watched one counts."""
    return f"{_watched(run)[0].rpartition('/')[0]}/loss"


def _watched(run: LoggedRun) -> tuple[str, int]:
    """Returns the metric that picks the best weights, and 1 if a higher one is better or else -1."""
    if best := (run.summary or {}).get("best"):
        return best["metric"], 1 if best["mode"] == "max" else -1
    return ("val/top1", 1) if run.curve("val/top1") else ("val/loss", -1)


def _overfitting(run: LoggedRun) -> str | None:
    losses, training = run.curve(_validation_loss(run)), run.curve("train/loss")
    if not losses:
        return None
    lowest, last = min(losses, key=losses.__getitem__), max(losses)
    if losses[last] - losses[lowest] <= max(_CLEAR_SHARE * abs(losses[lowest]), _LEAST_RISE_IN_LOSS):
        return None
    metric, sign = _watched(run)
    scores = run.curve(metric)
    if not all({lowest, last} <= own.keys() for own in (training, scores)) or training[last] >= training[lowest]:
        return None
    # A classifier's loss also rises when it only grows too sure of itself, while its score still improves.
    if sign * (scores[last] - scores[lowest]) > 0:
        return None
    return (
        f"It shows signs of overfitting: after step {lowest:,} the validation loss rose from {losses[lowest]:.4g} to "
        f"{losses[last]:.4g}, while the training loss fell. Try more data, a lower {_length_key(run)} or a higher "
        "optim.weight_decay."
    )


def _trend(run: LoggedRun) -> str | None:
    metric, sign = _watched(run)
    if len(scores := run.curve(metric)) < 2:
        return None
    last = max(scores)
    since = max((step for step in scores if step <= last * (1 - _LAST_PART)), default=min(scores))
    gain, noise = sign * (scores[last] - scores[since]), _noise(run, metric)
    change = _change(metric, scores, since, last)
    if gain < -noise:
        return f"It got worse towards the end: {change}."
    if gain <= noise:
        # On few samples a score moves in jumps, and the loss shows more.
        losses = run.curve(key := _validation_loss(run))
        if gain < 0 or not {since, last} <= losses.keys() or not _fell_clearly(losses[since], losses[last]):
            return f"It showed no clear change at the end: {change}."
        change = _change(key, losses, since, last)
    if not run.summary:
        return f"It is still improving: {change}."
    if run.summary.get("stopped_early"):
        return f"It was still improving when it stopped: {change}."
    return f"It was still improving: {change}. A longer run may do better ({_longer(run)})."


def _change(metric: str, values: Mapping[int, float], first: int, last: int) -> str:
    before, after = (shown_metric(metric, values[step]) for step in (first, last))
    return f"{metric} was {before} at step {first:,} and {after} at step {last:,}"


def _noise(run: LoggedRun, metric: str) -> float:
    """Returns the change in a metric that is too small to speak of."""
    *_, value = values = list(run.curve(metric).values())
    start, _, name = metric.rpartition("/")
    samples = run.curve(f"{start.replace('val_ema', 'val', 1)}/samples")
    if name != "top1" or not (0 <= value <= 1 and samples):
        return _NOTABLE_SHARE * max(abs(value), max(values) - min(values))
    count = max(1, *samples.values())
    return max(math.sqrt(value * (1 - value) / count), 1.5 / count, _LEAST_GAIN_IN_ACCURACY)


def better_weights(run: LoggedRun) -> Mapping[str, Any] | None:
    """Returns the summary's best evaluation, if it beats the last one."""
    best = (run.summary or {}).get("best")
    if not best or run.folds or not run.summary or best["step"] == run.summary["steps"]:
        return None
    return best if run.curve(best["metric"]).get(run.summary["steps"]) != best["value"] else None


def shown_metric(metric: str, value: float) -> str:
    return format(value, ".1%" if metric.rpartition("/")[2] in ("top1", "top5", "token_accuracy") else ".4g")


def _length_key(run: LoggedRun) -> str:
    return "train.epochs" if run.config.get("train.epochs") else "train.steps"


def _longer(run: LoggedRun) -> str:
    key = _length_key(run)
    return f"{key}={2 * run.config[key]:.15g}" if run.config.get(key) else key
