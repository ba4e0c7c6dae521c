"""The turns of a conversation in any of their usual forms, as a chat template takes them."""

import ast
import json
from contextlib import suppress
from typing import Any, TypeAlias

from trainer.text.reading.files import is_missing
from trainer.text.reading.streams import RowError
from trainer.utils import some_of

Message: TypeAlias = dict[str, Any]
# A message has this key if it may not train: with false where the data says so, or because it is a part of a prompt.
TRAINS, IN_PROMPT = "trains", "in a prompt"

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")


def parsed(value: Any) -> Any:
    """A cell of a table holds a list or a mapping as JSON, or as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def are_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(str(key).lower() in ("role", "from", "speaker") for key in first)


def turns_in(value: Any, column: str, role: str | None = None) -> list[Message]:
    """Reads a cell that holds turns. With a `role`, it may also hold the text of one."""
    if role and not are_turns(parsed(value)):
        return [{"role": role, "content": text_in(value, column)}]
    if isinstance(turns := parsed(value), dict):
        turns = [turns]
    if not isinstance(turns, list):
        raise RowError(f"{column} is not a list of turns. Give each turn a role and a content")
    return [_message(turn, f"turn {number} of {column}") for number, turn in enumerate(turns, 1)]


def text_in(value: Any, column: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not is_missing(value):
        return json.dumps(value)
    if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        if others := [str(part.get("type")) for part in value if not isinstance(part.get("text"), str)]:
            raise RowError(f"{column} has a part of the type {others[0]}, and only text trains. Remove it")
        return "".join(part["text"] for part in value)
    what = "is missing" if is_missing(value) else f"is a {type(value).__name__}"
    raise RowError(f"{column} {what}. Give it a text, or remove the row")


def tools_in(value: Any) -> list[Any] | None:
    if not (tools := parsed(value)):
        return None
    if not (isinstance(tools, list) and all(isinstance(parsed(one), dict) for one in tools)):
        raise RowError("tools is not a list of the tools' schemas. Correct or remove it")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in map(parsed, tools)]


def _message(given: Any, where: str) -> Message:
    if not are_turns(given) or not isinstance(given, dict):
        raise RowError(f"{where} has no role. Give each turn a role and a content")
    turn = {str(key).lower(): value for key, value in given.items() if not is_missing(value)}
    speaker = str(_first_of(turn, "role", "from", "speaker")).strip().lower()
    if (role := _ROLES.get(speaker)) is None:
        raise RowError(f"{where} has the role {speaker!r}. Use {some_of(dict.fromkeys(_ROLES.values()))}")
    content, calls = _first_of(turn, "content", "value", "text"), parsed(_first_of(turn, "tool_calls", "function_call"))
    if speaker in ("function_call", "tool_call"):
        content, calls = None, parsed(content)
    message: Message = {"role": role} | {key: turn[key] for key in _PASSED_ON if key in turn}
    if calls:
        message["tool_calls"] = [_call(one, where) for one in (calls if isinstance(calls, list) else [calls])]
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message["content"] = "" if calls and content is None else text_in(content, f"the content of {where}")
    weight = _first_of(turn, "weight", "train", "training", "loss")
    if weight not in (None, 0, 1):
        raise RowError(f"{where} has the weight {weight!r}. Give 0 to leave a turn out of the loss, or else 1")
    return message | ({TRAINS: False} if weight == 0 else {})


def _are_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(one, dict) and one.get("type") == "text" for one in content)
    )


def _first_of(turn: dict[str, Any], *keys: str) -> Any:
    return next((turn[key] for key in keys if key in turn), None)


def _call(given: Any, where: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RowError(f"a tool call in {where} has no name. Give it a name and arguments")
    # OpenAI's files hold the arguments as text, which a template would put in quotes.
    if not isinstance(arguments := parsed(function.get("arguments") or function.get("parameters") or {}), dict):
        raise RowError(f"the arguments of a tool call in {where} are not a JSON object. Correct them")
    own_id = {"id": given["id"]} if "id" in given else {}
    return own_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
