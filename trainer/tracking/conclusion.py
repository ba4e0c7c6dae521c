"""What the terminal says at the end of a run: how it went, and what to run next."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from trainer.tracking.learning import better_weights, learning, shown_metric
from trainer.tracking.logged_run import LoggedRun
from trainer.tracking.next_commands import next_commands
from trainer.tracking.timing import time_taken
from trainer.tracking.weakest import weakest
from trainer.utils import log
from trainer.utils.shell import shell_word

_is_one_of_many = ContextVar("is_one_of_many", default=False)


@contextmanager
def without_conclusions() -> Iterator[None]:
    """Keeps a fold or a trial from giving advice, as its cross-validation or its sweep ends with its own."""
    token = _is_one_of_many.set(True)
    try:
        yield
    finally:
        _is_one_of_many.reset(token)


def conclude(run: LoggedRun, report: str | None) -> None:
    """`report` is where the run's page is, if it has one."""
    if _is_one_of_many.get():
        return
    lines = [" ".join(["The run is finished.", *time_taken(run)]), *learning(run)]
    if best := better_weights(run):
        score = f"{best['metric']} {shown_metric(best['metric'], best['value'])}"
        lines.append(f"The weights of step {best['step']:,} scored best ({score}), and --weights best takes them.")
    lines += weakest(run)
    following = next_commands(run) | ({"Open the report": shell_word(report)} if report else {})
    width = max(map(len, following), default=0) + 1
    steps = [f"  {purpose + ':':{width}}  {command}" for purpose, command in following.items()]
    log.info("\n".join(["", *lines, *(["", "What to do next:", *steps] if steps else []), ""]))
