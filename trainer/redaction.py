"""Keeping the passwords and signatures of URLs out of everything that the trainer writes, sends or prints."""

import re
from typing import Any, TypeVar

T = TypeVar("T")

# A password may hold a slash or an @, so it runs to the last @. What follows the colon of a host is a port.
_PASSWORD = re.compile(r"(?<=://)[^\s/:@\[]*:(?!\d*(?:[/?#]|$))\S*@(?=[^\s@]*(?:\s|$))")
_TOKEN = re.compile(r"(?i)\b(https?://)[^\s/?#]*@")
# In a store's URL a question mark may be a wildcard, so there a query must have a value.
_QUERY = re.compile(r"""(?i)(\bhttps?://[^\s?#]*|://[^\s?#]*(?=\?[^\s/]*=))[?#]\S*?(?=[.,:;)'"\]]*(?:\s|$))""")


def redacted(value: T) -> T:
    """Returns a text without the user, password and query of its URLs. Lists and dicts are searched for texts."""
    given: Any = value
    if isinstance(given, dict):
        return {redacted(key): redacted(item) for key, item in given.items()}  # type: ignore[return-value]
    if isinstance(given, list | tuple):
        return type(given)(map(redacted, given))  # type: ignore[return-value]
    if not (isinstance(given, str) and "://" in given):
        return value
    return _QUERY.sub(r"\1", _TOKEN.sub(r"\1", _PASSWORD.sub("", given)))  # type: ignore[return-value]
