"""Filling in a template. Every value is escaped, so that a user's text stays text."""

import json
from functools import cache
from typing import Any

from trainer.tracking.html import chart
from trainer.tracking.validation import class_name
from trainer.utils import printable


def rendered(template: str, **values: Any) -> bytes:
    return _environment().get_template(f"{template}.html.jinja").render(**values).encode(errors="replace")


@cache
def _environment() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("trainer.tracking.html", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Escaping leaves control characters, of which one can reverse the text around it.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals.update(frame=chart, scatter=chart.scatter, class_name=class_name)
    environment.filters["shown"] = _shown
    environment.filters["number"] = lambda value: "–" if value is None else f"{value:.4g}"  # noqa: RUF001
    environment.filters["percent"] = lambda share: "–" if share is None else f"{share:.1%}"  # noqa: RUF001
    return environment


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
