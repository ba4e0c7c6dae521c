"""What `trainer data check` and `trainer data show` print of text."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from trainer.data.records import evenly_spaced
from trainer.text.encoding import FLAG
from trainer.text.records import TokenRecords

_SHOWN, _MOST_IN_A_RUN = 2, 600  # rows; characters
LEGEND = "The tokens that train stand between ⟦ and ⟧."


def examine(records: TokenRecords) -> tuple[dict[str, Any], np.ndarray]:
    shown = [shown_row(records, index) for index in evenly_spaced(len(records), _SHOWN)]
    return figures_of(records) | {"examples": shown}, records.column("digest")


def figures_of(records: TokenRecords) -> dict[str, Any]:
    lengths = np.percentile(records.lengths, [0, 50, 95, 100], method="nearest").tolist()
    left_out = [cache.name(*place) for cache in records.caches for place in cache.facts.left_out_at]
    return {
        "task": records.task,
        "forms": list(dict.fromkeys(form for cache in records.caches for form in cache.facts.forms)),
        "tokens": int(records.column("length").sum()),
        "trained_tokens": None if records.has_labels else int(records.column("trained").sum()),
        "lengths": dict(zip(("min", "median", "p95", "max"), lengths, strict=True)),
        "cut": int(records.column("is_cut").sum()),
        # These are of the source, which a hold-out shares with training.
        "left_out": sum(cache.facts.left_out for cache in records.caches),
        "left_out_such_as": left_out,
    }


def shown_row(records: TokenRecords, index: int) -> dict[str, str]:
    sides = records.row(index)
    if records.has_labels:
        text = _shortened(records.tokenizer.decode((sides[0] & ~FLAG).tolist()))
        return {"name": records.name(index), "text": text, "label": records.label_text(index)}
    titles = ("chosen", "rejected") if len(sides) > 1 else ("text",)
    return {"name": records.name(index)} | {
        title: _marked(side, records.tokenizer) for title, side in zip(titles, sides, strict=True)
    }


def _marked(tokens: np.ndarray, tokenizer: Any) -> str:
    """Nothing predicts a row's first token. Each run is decoded with those before it, as its spaces depend on them."""
    ids, text, end, before = (tokens & ~FLAG).tolist(), "", 0, ""
    for trains, run in groupby([False, *(tokens[1:] >= FLAG).tolist()]):
        end += len(list(run))
        so_far = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        own, before = _shortened(so_far[len(before) :]), so_far
        text += f"⟦{own}⟧" if trains else own
    return text


def _shortened(text: str) -> str:
    half = _MOST_IN_A_RUN // 2
    return text if len(text) <= _MOST_IN_A_RUN else f"{text[:half]} [...] {text[-half:]}"


def describe(split: str, figures: Mapping[str, Any]) -> list[str]:
    trained = figures["trained_tokens"]
    lines = [
        f"{split}: {'; '.join(figures['forms'])}",
        f"  {figures['tokens']:,} tokens" + (f", of which {trained:,} train" if trained else ""),
        "  lengths: {min:,} to {max:,}; median {median:,}; 95% up to {p95:,}".format(**figures["lengths"]),
        f"  {figures['cut']:,} rows are cut; {figures['left_out']:,} have nothing to train and are left out",
        *(f"    {name}" for name in figures["left_out_such_as"]),
    ]
    rows = [line for row in figures["examples"] for line in _row_lines(row)]
    return [*lines, *([f"  {LEGEND}"] if trained else []), *rows, ""]


def _row_lines(row: Mapping[str, str]) -> Iterator[str]:
    for title, text in row.items():
        if title == "name":
            yield from ("", f"  {text}")
            continue
        yield from [f"    {title}:"] if title in ("chosen", "rejected") else []
        yield from (f"    | {line}" for line in (f"label: {text}" if title == "label" else text).split("\n"))
