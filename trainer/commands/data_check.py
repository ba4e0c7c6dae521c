"""`trainer data check`, for which every sample is decoded in full."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainer.commands.tables import table
from trainer.config import Config
from trainer.config.plan import batch_size_for, too_few_samples
from trainer.data.records import Records
from trainer.data.splits.opening import Splits, open_splits
from trainer.data.unreadable import most_left_out
from trainer.modality import load_modality, modality_name
from trainer.utils import printable

_MOST_CLASSES, _MOST_GROUPS, _MOST_IN_A_GROUP = 40, 10, 4
_NOTABLE_IMBALANCE = 3


def check_data(config: Config) -> dict[str, Any]:
    modality = load_modality(config.data.modality)
    formats = modality.formats(config, "checking")
    splits = open_splits(config, formats, strict=False, reads_all=True, stream=False, screen=True)
    seen = {split: modality.examine(records) for split, records in splits.sources.items()}
    return {
        "modality": modality_name(config.data.modality),
        "task": splits.train.kind if splits.train.has_labels else None,
        "classes": splits.train.classes,
        "splits": {split: _describe(splits.sources[split], modality.noun) | seen[split][0] for split in seen},
        "unreadable": splits.left_out(),
        "duplicates": _duplicates(splits, np.concatenate([digests for _, digests in seen.values()]), modality.noun),
        "problems": _problems(splits, config, modality.noun),
    }


def _describe(source: Records, noun: str) -> dict[str, Any]:
    if not source.has_labels:
        return {noun: len(source)}
    counts = source.counts()
    return {
        noun: len(source),
        "counts": dict(zip(source.classes, counts.tolist(), strict=True)),
        "imbalance": float(counts.max() / counts[counts > 0].min(initial=max(1, counts.max()))),
        **({"values": _ranges(source)} if source.kind == "regression" else {}),
    }


def _ranges(source: Records) -> dict[str, dict[str, float]]:
    rows = np.percentile(source.labels, [0, 50, 100], axis=0).T.tolist()
    return {
        name: dict(zip(("min", "median", "max"), row, strict=True))
        for name, row in zip(source.classes, rows, strict=True)
    }


def _duplicates(splits: Splits[Any], digests: np.ndarray, noun: str) -> list[dict[str, Any]]:
    """Returns the groups of equal samples. Those that reach across splits or classes come first."""
    _, group_of, sizes = np.unique(digests, return_inverse=True, return_counts=True)
    members, start = defaultdict(list), 0
    for split, source in splits.sources.items():
        for index in np.flatnonzero(sizes[group_of[start : start + len(source)]] > 1).tolist():
            sample = {"split": split, "class": source.label_text(index), "name": source.name(index)}
            members[group_of[start + index]].append(sample)
        start += len(source)
    groups = [
        {
            "across_splits": len({sample["split"] for sample in samples}) > 1,
            "across_classes": len({sample["class"] for sample in samples}) > 1,
            noun: samples,
        }
        for samples in members.values()
    ]
    return sorted(groups, key=lambda group: (not group["across_splits"], not group["across_classes"]))


def _problems(splits: Splits[Any], config: Config, noun: str) -> list[str]:
    """Returns what `trainer train` would refuse."""
    problems = [
        f"{len(found):,} of the {splits.listed[split]:,} {split} {noun} cannot be read, and data.max_unreadable allows "
        f"{most:,}. Replace or remove them, or raise it."
        for split, found in splits.unreadable.items()
        if len(found) > (most := most_left_out(splits.listed[split], config.data))
    ]
    batch = 1 if config.train.batch_tokens else batch_size_for(config.train, len(splits.train))
    short = too_few_samples(len(splits.train), batch)
    return [*problems, *filter(None, (splits.unused_patterns, short))]


def findings_as_text(found: Mapping[str, Any]) -> str:
    modality = load_modality(found["modality"])
    own = [line for split, figures in found["splits"].items() for line in modality.describe(split, figures)]
    noun = modality.noun
    sections = (_counts(found, noun), own, _unreadable(found["unreadable"]), _duplicate_lines(found, noun))
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _counts(found: Mapping[str, Any], noun: str) -> Iterator[str]:
    splits, classes = found["splits"], found["classes"]
    if not classes:
        yield from table([["", *splits], [noun, *(f"{split[noun]:,}" for split in splits.values())]])
        return
    if found["task"] == "regression":
        form = "{min:.5g} to {max:.5g} (median {median:.5g})".format
        ranges = [[name, *(form(**split["values"][name]) for split in splits.values())] for name in classes]
        yield from table([["value", *splits], *ranges, [noun, *(f"{split[noun]:,}" for split in splits.values())]])
        return
    shown = classes
    if len(classes) > _MOST_CLASSES:
        by_size = sorted(classes, key=splits["train"]["counts"].get, reverse=True)
        shown = by_size[: _MOST_CLASSES // 2] + by_size[-_MOST_CLASSES // 2 :]
    rows = [[name, *(f"{split['counts'][name]:,}" for split in splits.values())] for name in shown]
    total = [f"all {len(classes):,} classes", *(f"{split[noun]:,}" for split in splits.values())]
    ratio = ["imbalance (most/fewest)", *(f"{split['imbalance']:.2f}" for split in splits.values())]
    yield from table([["class", *splits], *rows, total, ratio])
    if shown is not classes:
        yield "These are the largest and the smallest classes. --json has them all."
    if splits["train"]["imbalance"] >= _NOTABLE_IMBALANCE and found["task"] == "multiclass":
        yield "train.sampling=balanced or train.class_weights=balanced would even out the classes."


def _unreadable(samples: Sequence[Mapping[str, str]]) -> Iterator[str]:
    yield f"unreadable: {len(samples):,}"
    yield from ("  {name}: {reason}".format(**sample) for sample in samples)


def _duplicate_lines(found: Mapping[str, Any], noun: str) -> Iterator[str]:
    groups = found["duplicates"]
    splits, classes = (sum(group[key] for group in groups) for key in ("across_splits", "across_classes"))
    yield (
        f"duplicates (the same values): {len(groups):,} groups; {len(groups) - splits:,} within a split, "
        f"{splits:,} across splits, {classes:,} with different labels"
    )
    for group in groups[:_MOST_GROUPS]:
        named = ["{name} ({split}, {class})".format(**sample) for sample in group[noun]]
        more = f" and {len(named) - _MOST_IN_A_GROUP:,} more" if len(named) > _MOST_IN_A_GROUP else ""
        yield "  " + " = ".join(named[:_MOST_IN_A_GROUP]) + more
    if len(groups) > _MOST_GROUPS:
        yield "  --json has them all."
