"""What a row holds, by the names of its columns: a conversation, a prompt with answers, or a text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from trainer.config.data import DataConfig
from trainer.config.keys import did_you_mean
from trainer.data.formats.naming import LABEL_NAMES, plain
from trainer.data.formats.table_columns import may_be_labels
from trainer.text.reading.files import is_missing
from trainer.text.reading.streams import RowError
from trainer.text.reading.turns import IN_PROMPT, TRAINS, Message, are_turns, parsed, text_in, tools_in, turns_in
from trainer.utils import some_of
from trainer.utils.text import shared_start

# The usual names of each kind of column, in lower case and without punctuation.
_NAMES = {
    "turns": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human", "request"),
    "context": ("input", "inputs", "context"),
    "response": ("completion", "response", "output", "answer", "assistant", "solution", "reply", "target", "targets"),
    "chosen": ("chosen", "preferredoutput", "chosenresponse", "preferred", "accepted"),
    "rejected": ("rejected", "nonpreferredoutput", "rejectedresponse", "dispreferred"),
    "system": ("system", "systemprompt", "systemmessage"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text", "content", "document", "sentence", "review", "tweet", "comment", "message", "body", "utterance"),
    "label": (*LABEL_NAMES, "intent", "sentiment", "topic", "tags", "emotion", "score", "rating"),
}
_PAIRS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"))
_KEYS = {"prompt": "data.prompt", "response": "data.response", "label": "data.labels"}
_KNOWN = {name for names in (*_NAMES.values(), *_PAIRS) for name in names}
_plain = lru_cache(1024)(plain)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    joint: str | None = None  # what joins a prompt and its answer without a template. None if the row has turns


@dataclass(frozen=True)
class Example:
    """Has conversations, or else texts."""

    form: str  # says which columns were read as what
    conversations: Sequence[Conversation] = ()  # one, or the chosen and the rejected one
    texts: Sequence[str] = ()  # a document, or the one or two texts that have a label
    cells: Mapping[str, str] = field(default_factory=dict)  # its label, group and fold


class Columns:
    """A row's cells, by the names that the user has given or by the usual ones."""

    def __init__(self, values: Any, config: DataConfig) -> None:
        if not isinstance(values, dict):
            values = {"messages" if isinstance(values, list) else "text": values}
        if isinstance(inner := values.get("input"), dict) and "messages" in inner:  # OpenAI's preferences
            values = {key: value for key, value in values.items() if key != "input"} | inner
        self._values, self._config = values, config
        self._by_name = {_plain(name): name for name, value in reversed(values.items()) if not is_missing(value)}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    @property
    def names(self) -> list[str]:
        return list(self._values)

    def named(self, wanted: str, key: str) -> str:
        if wanted in self._values:
            return wanted
        if name := self._by_name.get(_plain(wanted)):
            return name
        if wanted.isdigit() and 0 < int(wanted) <= len(self._values):
            return self.names[int(wanted) - 1]
        raise RowError(
            f"{key} is {wanted}, and the row has {some_of(self._values, 12)}.{did_you_mean(wanted, self._values)} "
            "Correct one of the two"
        )

    def all_of(self, names: Sequence[str]) -> list[str]:
        return [self._by_name[name] for name in names if name in self._by_name]

    def find(self, role: str) -> str | None:
        found = self.all_of(_NAMES[role])
        if len(found) > 1 and role in ("text", "label") and _plain(found[0]) == _NAMES[role][0]:
            return found[0]
        if len(found) > 1:
            fix = f"Set {_KEYS.get(role, 'data.text')} to the one that is meant"
            raise RowError(
                f"it has both {found[0]} and {found[1]}. {fix if role in (*_KEYS, 'text', 'turns') else 'Remove one'}"
            )
        return found[0] if found else None

    def prompt(self) -> str | None:
        return self.named(self._config.prompt, "data.prompt") if self._config.prompt else self.find("prompt")

    def answers(self) -> list[str]:
        """Returns the column of the answer, those of the chosen and the rejected one, or none."""
        if given := self._config.response:
            return [self.named(name, "data.response") for name in _listed(given)]
        pair = [name for name in (self.find("chosen"), self.find("rejected")) if name]
        if len(pair) == 1:
            raise RowError(f"it has {pair[0]}, and not the other answer of the pair. Add that, or remove the row")
        return pair or list(filter(None, [self.find("response")]))

    def texts(self) -> list[str]:
        if given := self._config.text:
            return [self.named(name, "data.text") for name in _listed(given)]
        pairs = (found for pair in _PAIRS if len(found := self.all_of(pair)) == 2)
        return next(pairs, None) or list(filter(None, [self.find("text")]))

    def others(self) -> dict[str, str]:
        """Returns the cells that data.group and data.folds name. Only training's rows need to have them."""
        named = {key: self._by_name.get(_plain(name)) for key, name in self._config.other_columns.items()}
        return {key: _cell(self[name]) for key, name in named.items() if name}


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _cell(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if is_missing(value) else json.dumps(value, default=str)


def is_known(name: str, config: DataConfig) -> bool:
    """Tells whether a column of this name would be read."""
    given = (one for names in (config.text, config.prompt, config.response, config.labels) for one in _listed(names))
    return _plain(name) in _KNOWN or _plain(name) in map(_plain, given)


def kind_shown(values: Any, config: DataConfig) -> str:
    """Returns the kind of task that a source's first row is for."""
    row = Columns(values, config)
    if config.labels or (
        row.all_of(_NAMES["label"]) and not row.all_of(_NAMES["prompt"] + _NAMES["context"]) and row.texts()
    ):
        return "labels"
    return "preference" if len(row.answers()) == 2 else "language_model"


def example_in(values: Any, kind: str, config: DataConfig) -> Example:
    row = Columns(values, config)
    example = _labelled(row, config) if kind == "labels" else _to_generate(row, config)
    if kind == "preference" and len(example.conversations) < 2:
        raise RowError(
            f"it has {some_of(row.names, 12)}, and no chosen and rejected answer. Name their columns with "
            "data.response=[CHOSEN,REJECTED], or use the recipe sft"
        )
    if kind == "language_model" and len(example.conversations) > 1:
        example = Example(f"{example.form}, of which the first alone trains", example.conversations[:1])
    return replace(example, cells={**example.cells, **row.others()})


def texts_in(values: Any, config: DataConfig) -> list[str]:
    """Returns the text to classify, or the pair of them."""
    row = Columns(values, config)
    return [text_in(row[name], name).strip() for name in _text_columns(row)]


def prompt_in(values: Any, config: DataConfig) -> Conversation:
    """Returns what a row asks, without any answer that it ends in."""
    row = Columns(values, config)
    if not (prompt := _prompt(row, config)[0]):
        prompt = Conversation(turns_in(row[name := _text_columns(row)[0]], name, "user"), joint="")
    messages = list(prompt.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return replace(prompt, messages=messages)


def _text_columns(row: Columns) -> list[str]:
    if names := row.texts() or list(filter(None, [row.prompt() or row.find("context")])):
        return names
    raise RowError(f"which of {some_of(row.names, 12)} has the text? Set data.text to its name, or its number from 1")


def _labelled(row: Columns, config: DataConfig) -> Example:
    names = _text_columns(row)
    free = [name for name in row.names if name not in (*names, *config.other_columns.values()) and may_be_labels(name)]
    if config.labels:
        labels = [row.named(name, "data.labels") for name in _listed(config.labels)]
    else:
        labels = [found] if (found := row.find("label")) else free
        if len(labels) > 1:
            raise RowError(f"which of {some_of(labels, 12)} has the label? Set data.labels to it, or to a list")
    cells = {f"label {name if len(labels) > 1 else ''}": _cell(row[name]) for name in labels}
    form = f"texts in {' and '.join(names)}, with labels in {' and '.join(labels)}"
    return Example(form, texts=[text_in(row[name], name).strip() for name in names], cells=cells)


def _prompt(row: Columns, config: DataConfig) -> tuple[Conversation | None, list[str]]:
    """Returns the turns that a row has before its columns of answers, with the columns that they are from."""
    turns = None if config.prompt else row.texts()[0] if config.text else row.find("turns")
    prompt, joint = None if turns else row.prompt(), None
    context = None if turns or (config.prompt and prompt in row.all_of(_NAMES["context"])) else row.find("context")
    if turns and config.text and not config.response and not are_turns(parsed(row[turns])):
        return None, []
    if not (names := [name for name in (turns, prompt, context) if name]):
        return None, []
    messages = turns_in(row[names[0]], names[0], None if turns and not config.text else "user")
    if not are_turns(parsed(row[names[0]])) and messages:
        more = text_in(row[context], context) if prompt and context else ""
        messages[0]["content"] += f"\n\n{more}" if more.strip() else ""
        joint = "" if _plain(names[0]) == "prompt" else "\n"
    if (history := row.find("history")) and (earlier := parsed(row[history])):
        messages, names, joint = _history(earlier, history) + messages, [history, *names], None
    if (system := row.find("system")) and row[system] and not any(one["role"] == "system" for one in messages):
        messages, names = turns_in(row[system], system, "system") + messages, [system, *names]
    tools = tools_in(row[name]) if (name := row.find("tools")) else None
    options = parsed(next((row[name] for name in row.all_of(["chattemplatekwargs"])), None)) or {}
    if not isinstance(options, dict):
        raise RowError("chat_template_kwargs is not a mapping. Correct or remove it")
    return Conversation(messages, tools, options, joint), names


def _history(earlier: Any, column: str) -> list[Message]:
    if are_turns(earlier) or not (
        isinstance(earlier, list) and all(isinstance(one, list) and len(one) == 2 for one in earlier)
    ):
        return turns_in(earlier, column)
    return [
        turn
        for asked, said in earlier
        for turn in turns_in(asked, column, "user") + turns_in(said, column, "assistant")
    ]


def _to_generate(row: Columns, config: DataConfig) -> Example:
    prompt, names = _prompt(row, config)
    has_all = prompt and prompt.joint is None and [one["role"] for one in prompt.messages[-1:]] == ["assistant"]
    is_a_text = config.text and not (prompt or config.response)
    answers = [] if is_a_text or (has_all and not config.response and not row.find("chosen")) else row.answers()
    if prompt and not answers and prompt.joint is None and (has_all or _plain(names[-1]) not in _NAMES["prompt"]):
        return Example(f"conversations in {' and '.join(names)}", [prompt])
    if len(answers) == 2 or (prompt and answers):
        endings = [turns_in(row[name], name, "assistant") for name in answers]
        form = f"prompts in {' and '.join(names)}, answers" if names else "pairs"
        return Example(
            f"{form} in {' and '.join(answers)}", _answered(prompt, endings, [row[name] for name in answers])
        )
    if texts := row.texts():
        return Example(f"plain text in {texts[0]}", texts=[text_in(row[texts[0]], texts[0])])
    raise RowError(
        f"it has {some_of((name for name in row.names if not is_missing(row[name])), 12) or 'no cell'}, and so no "
        "conversation, no prompt with its answer, and no text. Fill in the row, or name the columns with data.prompt "
        "and data.response, or with data.text"
    )


def _answered(prompt: Conversation | None, endings: list[list[Message]], cells: list[Any]) -> list[Conversation]:
    """Joins each ending to the prompt, which does not train. The two of a pair may each begin with it instead."""
    if len(endings) == 2 and all(ending and ending[0]["role"] != "assistant" for ending in endings):
        shared = shared_start([[json.dumps(one, sort_keys=True) for one in own[:-1]] for own in endings])
        if not shared:
            raise RowError("the two conversations of the pair begin differently. Give them the same prompt")
        system = (
            [one for one in prompt.messages[:1] if one["role"] == "system" != endings[0][0]["role"]] if prompt else []
        )
        prompt = replace(prompt or Conversation([]), messages=system + endings[0][: len(shared)], joint=None)
        endings = [ending[len(shared) :] for ending in endings]
    elif prompt is None:
        start = shared_start([own[0]["content"] for own in endings if own])
        start = start[: max(map(start.rfind, " \n"))] if " " in start or "\n" in start else ""
        if not (start.strip() and all(isinstance(cell, str) for cell in cells)):
            raise RowError("the pair has no prompt, and its answers do not begin with one. Set data.prompt")
        prompt = Conversation([{"role": "text", "content": start}], joint="")
        endings = [[{"role": "assistant", "content": cell[len(start) :]}] for cell in cells]
    given = [{TRAINS: IN_PROMPT} | one if one["role"] == "assistant" else one for one in prompt.messages]
    return [
        replace(prompt, messages=given + ending, joint=prompt.joint if len(ending) == 1 else None) for ending in endings
    ]
