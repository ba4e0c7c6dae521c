"""Which characters of a rendered conversation the assistant writes, for any chat template.

Few templates mark the turns, and many render a turn differently once another follows it. So the conversation is
rendered a second time with a mark in each message. A turn begins where the template's own prompt for it ends, and runs
to the token that closes it.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import UserError
from trainer.text.reading.forms import Conversation
from trainer.text.reading.streams import RowError
from trainer.text.reading.turns import TRAINS, Message
from trainer.utils import first_line
from trainer.utils.text import decode_text, shared_start

NONE = "none"
# It needs no token that a base model lacks.
_SIMPLE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_MARK = re.compile(r"QZXMARK(\d+)KRAMXZQ")
# Some templates write today's date, and a run must have the same tokens on any day.
_TODAY, _FIXED_DAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""), date(2025, 1, 1)
_ANOTHER = "Correct the row, or set text.template to another template"


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the turns that train
    lacks_system: bool = False  # the template has left out the system's message


def template_named(given: str) -> str:
    """Takes the value of `text.template`."""
    if given.lower() in (NONE, "simple"):
        return NONE if given.lower() == NONE else _SIMPLE
    if "{{" in given or "{%" in given:
        return given
    try:
        return decode_text(Path(given).expanduser().read_bytes()).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot read text.template={given}: {first_line(error)}. Give a Jinja template, its file, simple or none."
        ) from None


class ChatTemplate:
    def __init__(self, tokenizer: Any, stops: Collection[int]) -> None:
        """`stops` are the tokens at which the checkpoint ends a generation."""
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        self._stops = [self._added[one].content for one in stops if one in self._added]
        turns = [{"role": role, "content": "Some words"} for role in ("user", "assistant") * 2]
        try:
            parts = _MARK.split(self._text(Conversation([_marked(one, at) for at, one in enumerate(turns)])))
        except RowError as error:
            raise UserError(f"The chat template cannot render a plain conversation: {error}.") from None
        after = dict(zip(parts[1::2], parts[2::2], strict=True))
        if not after.keys() >= {"1", "3"}:
            raise UserError("The chat template leaves out the assistant's text. Set text.template to another.")
        always_asks = self._text(Conversation(turns), asks=True) == self._text(Conversation(turns))
        self._closings = self._closings_in(after["1"], after["3"], always_asks)
        last = [tokenizer.encode(one, add_special_tokens=False)[-1] for one in self._closings]
        # These end a turn, the last turn's first.
        self.ends = list(dict.fromkeys(one for one in reversed(last) if one in self._added))

    def prompt(self, conversation: Conversation) -> str:
        """Returns the text that a model answers, as transformers renders it."""
        return self._text(conversation, asks=True, is_dated=True)

    def render(self, conversation: Conversation, trained: Sequence[int]) -> Rendered:
        """`trained` are the places of the assistant's turns that train."""
        messages = conversation.messages
        marked = replace(conversation, messages=[_marked(one, at) for at, one in enumerate(messages)])
        text, with_marks = self._text(conversation), self._text(marked)
        if _MARK.sub("", with_marks) != text:
            raise RowError(f"the chat template rewrites its text, so that the turns cannot be found. {_ANOTHER}")
        marks = {int(one[1]): one for one in reversed(list(_MARK.finditer(with_marks)))}
        lost = [at for at, one in enumerate(messages) if at not in marks and marked.messages[at] != one]
        for at in (at for at in lost if messages[at]["role"] != "system"):
            what = "tool call" if "tool_calls" in messages[at] else f"{messages[at]['role']}'s message"
            raise RowError(f"the chat template leaves out the {what} in turn {at + 1}. {_ANOTHER}")
        spans = [
            (self._start(marked, at, with_marks, marks), self._end(marked, at, with_marks, marks)) for at in trained
        ]

        def unmarked(place: int) -> int:
            return place - sum(len(one[0]) for one in _MARK.finditer(with_marks, 0, place))

        return Rendered(text, [(unmarked(start), unmarked(end)) for start, end in spans], bool(lost))

    def _start(self, marked: Conversation, at: int, whole: str, marks: dict[int, re.Match[str]]) -> int:
        asked = self._text(replace(marked, messages=marked.messages[:at]), asks=True)
        last = next(reversed([one for one in _MARK.finditer(asked) if int(one[1]) in marks]), None)
        start = max(whole.rfind(last[0], 0, marks[at].start()), 0) if last else 0
        tail = asked[last.start() if last else 0 :]
        shared = shared_start([tail, whole[start : marks[at].start()]])
        if shared != tail:  # such as a <think> that only the prompt has, whose bracket an answer may share by chance
            shared = re.sub(r"<[^<>\s]*$", "", shared)
        return start + len(shared)

    def _end(self, marked: Conversation, at: int, whole: str, marks: dict[int, re.Match[str]]) -> int:
        start = marks[at].end()
        following = next((one for one in _MARK.finditer(whole, start) if one[0] != marks[at][0]), None)
        rest = whole[start : following.start() if following else None]
        if found := [(rest.find(one), -len(one)) for one in (*self._closings, *self._stops) if one in rest]:
            return start + min(found)[0] - min(found)[1]
        if "tool_calls" not in marked.messages[at]:
            return start
        alone = self._text(replace(marked, messages=marked.messages[: at + 1])).partition(marks[at][0])[2]
        return start + len("".join(shared_start([self._tokens(rest), self._tokens(alone)])).rstrip())

    def _closings_in(self, after_an_answer: str, after_the_last: str, always_asks: bool) -> list[str]:
        """Takes what follows an answer within a conversation and at its end, and returns what closes each."""
        within, last = self._tokens(after_an_answer), self._tokens(after_the_last)
        shared, added = (
            shared_start([within, last]),
            {one.content for one in self._added.values() if one.content.strip()},
        )
        if always_asks and not any(one.strip() in self._stops for one in shared):  # it runs on into a next header
            shared = shared[: next((at + 1 for at, one in enumerate(shared) if one.strip() in added), len(shared))]
        closings = []
        for tokens in (within, last):
            own = shared if "".join(shared).strip() else tokens
            ends = [at for at, one in enumerate(own) if one.strip() in (self._stops if own is shared else added)]
            closings.append("".join(own[: ends[0] + 1] if ends else own if own is shared else []).rstrip())
        return list(filter(None, closings))

    def _tokens(self, text: str) -> list[str]:
        ends = [end for _, end in self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets]
        return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def _text(self, conversation: Conversation, asks: bool = False, is_dated: bool = False) -> str:
        template = self._tokenizer.get_chat_template(tools=conversation.tools)
        if not is_dated:
            template = _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2])), template)
        messages = [{key: value for key, value in one.items() if key != TRAINS} for one in conversation.messages]
        settings = {**conversation.options, "chat_template": template, "add_generation_prompt": asks, "tokenize": False}
        try:
            try:
                return self._tokenizer.apply_chat_template(messages, conversation.tools, **settings)
            except TypeError:  # DeepSeek's templates take a call's arguments only as text
                return self._tokenizer.apply_chat_template(
                    list(map(_with_text_arguments, messages)), conversation.tools, **settings
                )
        except Exception as error:  # a template is a program
            raise RowError(f"the chat template refuses it ({first_line(error)}). {_ANOTHER}") from None


def _marked(message: Message, at: int) -> Message:
    mark, content = f"QZXMARK{at}KRAMXZQ", message["content"]
    if calls := message.get("tool_calls"):
        last = calls[-1] | {"function": calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + mark}}
        return message | {"tool_calls": [*calls[:-1], last]}
    if not (end := len(content.rstrip())):
        return message
    # Templates trim a message, and look at how a user's begins and ends.
    if message["role"] != "assistant" and (gap := re.search(r"(?<=\S)\s", content[:end])):
        end = gap.start()
    return message | {"content": content[:end] + mark + content[end:]}


def _with_text_arguments(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
