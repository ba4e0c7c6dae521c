"""What `trainer verify` prints."""

from collections.abc import Mapping
from typing import Any

from trainer.commands.tables import table
from trainer.utils import printable

_LIKELY_CAUSES = (
    "Look for random numbers that come from no global generator, a use of the rank or the process count, state "
    "outside parameters and buffers, or a buffer whose update is not linear."
)


def verdicts_as_text(found: Mapping[str, Any]) -> str:
    rows = found["layouts"]
    title = ["layout", "processes", "verdict", "difference", "resumed from", "samples/s", "peak MB by process"]
    lines = [*table([title, *map(_cells, rows)]), ""]
    measured = [row for row in rows if "reference" in row]
    if found["exact"]:
        lines += [f"{row['weights_sha256']}  {row['strategy']}" for row in measured]
    elif measured:
        lines.append(
            f"Differences are the largest in any weight or buffer: from {measured[0]['reference']} after "
            f"{found['steps']} fp32 steps,\nand from the unbroken run after a resume. Speed and memory are for "
            f"{measured[0]['precision']}."
        )
    if any(row["verdict"] == "rounding" for row in rows):
        lines.append("rounding: noise of the size of fp32's rounding moves this model as far, so nothing is wrong.")
    lines += [f"{row['strategy']}: {row['reason']}" for row in rows if row["reason"]]
    if any(row["verdict"] == "mismatch" for row in rows):
        lines.append(_LIKELY_CAUSES)
    if found["passed"]:
        fastest, smallest = (_settings(found, found[key]) for key in ("fastest", "smallest"))
        lines.append(f"Recommended, as the fastest: {fastest}")
        lines += [f"For the least memory: {smallest}"] if smallest != fastest else []
    return printable("\n".join(lines))


def _cells(row: Mapping[str, Any]) -> list[str]:
    cells = [row["strategy"], row["processes"], row["verdict"]]
    if "reference" not in row:
        return [*cells, "", "", "", ""]
    resumes = ", ".join(f"{resume['from']} {resume['difference']:.1e}" for resume in row["resumes"])
    peaks = [f"{peak / 1e6:.0f}" for peak in row["peak_memory_bytes"]]
    return [*cells, f"{row['difference']:.1e}", resumes, f"{row['images_per_second']:,.0f}", " ".join(peaks)]


def _settings(found: Mapping[str, Any], strategy: str) -> str:
    processes = next(row["processes"] for row in found["layouts"] if row["strategy"] == strategy)
    layout = "" if strategy == "single" else f"backend/{strategy} "
    return f"{layout}backend.processes={processes} train.micro_batch_size={found['micro_batch_size']}"
