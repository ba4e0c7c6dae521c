"""What `--grid` and `--search` of `trainer sweep` say: the values that each key may take."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.errors import UserError

MOST_TRIALS = 10_000
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_RATIO_FOR_A_LOG_SCALE = 10


class Range(NamedTuple):
    low: float
    high: float
    is_whole: bool

    def drawn(self, trial: Any, key: str) -> str:
        is_log = self.low > 0 and self.high >= _RATIO_FOR_A_LOG_SCALE * self.low
        if self.is_whole:
            return str(trial.suggest_int(key, int(self.low), int(self.high), log=is_log))
        return repr(
            min(max(float(f"{trial.suggest_float(key, self.low, self.high, log=is_log):.3g}"), self.low), self.high)
        )

    @property
    def ends(self) -> list[str]:
        return [str(int(one)) if self.is_whole else repr(one) for one in (self.low, self.high)]


def parsed(option: str, words: Sequence[str]) -> dict[str, list[str] | Range]:
    """Each value stays text, and is read as an override is."""
    space: dict[str, list[str] | Range] = {}
    for word in words:
        key, _, text = (part.strip() for part in word.partition("="))
        if key in space or key == "run.dir":
            cause = "twice" if key in space else "which the sweep sets for each trial"
            raise UserError(f"{option} has {key}, {cause}. Remove it.")
        if ends := re.fullmatch(rf"({_NUMBER})\s*:\s*({_NUMBER})", text):
            low, high = map(float, ends.groups())
            if option == "--grid" or not (low < high and math.isfinite(high - low)):
                raise UserError(f"{option} has the range {word}. A range goes with --search, and from low to high.")
            space[key] = Range(low, high, is_whole=not re.search("[.eE]", text))
        elif all(values := _split(text)):
            space[key] = list(dict.fromkeys(values))
        else:
            raise UserError(f"{option} {word} lacks a value. Write it as {option} optim.lr=0.01,0.1")
    return space


def _split(text: str) -> list[str]:
    """Splits at the commas that are in no list, mapping or quotes."""
    values, depth = [""], 0
    for piece in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    return [one.strip() for one in values]
