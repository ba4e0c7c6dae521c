"""From an example to its tokens, each with whether it trains."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trainer.data.records import digest_of
from trainer.errors import UserError
from trainer.text.checkpoints import Description
from trainer.text.reading.files import Passage
from trainer.text.reading.forms import Conversation, Example
from trainer.text.reading.streams import RowError, check_decoded
from trainer.text.reading.turns import IN_PROMPT, TRAINS
from trainer.text.templates import NONE, ChatTemplate, Rendered

# A token is a uint32. Its highest bit says that it trains, or in a pair to classify that it is of the second text.
FLAG = np.uint32(1 << 31)
_MOST_TOKENS, _MOST_IN_A_PIECE = 4096, 1024
_NO_TEMPLATE = "the tokenizer has no chat template. Set text.template to simple, or to a template of your own"


class Encoded(NamedTuple):
    tokens: np.ndarray  # empty if nothing of the row trains
    key: int  # a digest of its prompt, which its copies share
    first: int = 0  # the length of a pair's chosen side
    is_cut: bool = False
    document: str = ""  # of plain text, which is still to be cut into pieces: "whole", "part" or "end"
    lacks_system: bool = False
    joint: str = ""


def context_of(description: Description) -> int | None:
    """Returns the most tokens that the model takes, if it says so."""
    config = description.config.get_text_config()
    limits = [getattr(config, "max_position_embeddings", None)]
    # RoBERTa's config counts two positions that no token can have.
    limits += [own] if limits[0] and 0 < limits[0] - (own := description.tokenizer.model_max_length) <= 2 else []
    return min(filter(None, limits), default=None)


def token_limits(description: Description, asked: int | str) -> tuple[int, int]:
    """Returns the most tokens of a row, and of a piece of plain text."""
    context = context_of(description)
    if isinstance(asked, int):
        if context and asked > context:
            raise UserError(f"text.max_tokens is {asked:,}, and the model takes {context:,} tokens at most. Lower it.")
        return asked, asked
    return min(context or _MOST_TOKENS, _MOST_TOKENS), min(context or _MOST_TOKENS, _MOST_IN_A_PIECE)


class Encoder:
    def __init__(self, description: Description, template: str | None, max_tokens: int, train_on: str) -> None:
        """`template` takes the place of the tokenizer's."""
        self.description, self.tokenizer = description, description.tokenizer
        self.max_tokens, self._train_on = max_tokens, train_on
        if template is not None:
            self.tokenizer.chat_template = None if template == NONE else template
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        self._added = {number for number, one in self.tokenizer.added_tokens_decoder.items() if one.content.strip()}
        marks = self._backend.encode("a")
        # The tokens that begin every text, such as Llama's BOS.
        self.start = marks.ids[: marks.special_tokens_mask.index(0)] if 0 in marks.special_tokens_mask else []
        given = getattr(description.generation, "eos_token_id", None)
        stops = [*(given if isinstance(given, list) else [given]), self.tokenizer.eos_token_id]
        self._stops = list(dict.fromkeys(one for one in stops if one is not None))

    @cached_property
    def template(self) -> ChatTemplate | None:
        return ChatTemplate(self.tokenizer, self._stops) if self.tokenizer.chat_template else None

    @property
    def stops(self) -> list[int]:
        """Returns the tokens that end a generation."""
        return list(dict.fromkeys([*self._stops, *(self.template.ends if self.template else ())]))

    @property
    def pad(self) -> int:
        return next((one for one in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id) if one is not None), 0)

    @property
    def identity(self) -> str:
        """Changes with anything that changes a row's tokens."""
        own = [
            self.tokenizer.chat_template,
            self.tokenizer.special_tokens_map,
            self._stops,
            self.max_tokens,
            self._train_on,
        ]
        return f"{digest_of(self._backend.to_str().encode())} {json.dumps(own, default=str)}"

    def encode(self, example: Example, has_labels: bool) -> Encoded:
        if has_labels:
            tokens, is_cut = self.to_classify(example.texts)
            return Encoded(tokens if any(example.texts) else tokens[:0], _key(example.texts), is_cut=is_cut)
        if example.texts:
            ids = self._ids(example.texts[0]).ids if example.texts[0].strip() else []
            return Encoded(self._ended(ids) if ids else np.zeros(0, np.uint32), _key(example.texts), document="whole")
        sides = [self._conversation(one, len(example.conversations) > 1) for one in example.conversations]
        cut = [tokens[: self.max_tokens] for tokens, _ in sides]
        asked = [one["content"] for one in example.conversations[0].messages if one["role"] != "system"]
        trains = all((tokens[1:] >= FLAG).any() for tokens in cut) and not (
            len(cut) > 1 and np.array_equal(cut[0], cut[1])
        )
        return Encoded(
            np.concatenate(cut)[: None if trains else 0],
            _key(asked[:1]),
            first=len(cut[0]) if len(cut) > 1 else 0,
            is_cut=any(len(tokens) > self.max_tokens for tokens, _ in sides),
            lacks_system=sides[0][1],
            joint=example.conversations[0].joint or "",
        )

    def encode_passage(self, passage: Passage) -> Encoded:
        found = self._ids(passage.text)
        ids = [
            one
            for one, (at, _) in zip(found.ids, found.offsets, strict=True)
            if passage.start <= at < passage.end + passage.is_last
        ]
        if passage.is_last:
            return Encoded(self._ended(ids), 0, document="end")
        return Encoded(np.array(ids, np.uint32) | FLAG, 0, document="part")

    def to_classify(self, texts: Sequence[str]) -> tuple[np.ndarray, bool]:
        """Returns the tokens of a text or a pair, and whether they were cut. The longer of a pair is cut first."""
        parts = list(map(self._ids, texts))
        room = self.max_tokens - self._backend.num_special_tokens_to_add(len(parts) > 1)
        lengths = [len(part) for part in parts]
        for part, other in zip(parts, [*lengths[1:], *lengths[:1]] if len(parts) > 1 else [0], strict=True):
            part.truncate(max(room - other, room // 2, 1))
        whole = self._backend.post_process(*parts)
        return np.array(whole.ids, np.uint32) | (np.array(whole.type_ids) == 1) * FLAG, sum(lengths) > room

    def prompt(self, conversation: Conversation, continues: bool, joint: str) -> list[int]:
        """Returns the tokens that the model is to go on from.

        `continues` says that it has learnt plain text alone, and `joint` is what followed its prompts in training.
        """
        if self.template and not (continues and conversation.joint is not None):
            return self._ids(self.template.prompt(conversation)).ids
        own = conversation if conversation.joint is None else replace(conversation, joint=joint)
        return [*self.start, *self._ids(_joined(own, own.messages)).ids]

    def _ids(self, text: str) -> Any:
        return self._backend.encode(check_decoded(text), add_special_tokens=False)

    def _ended(self, ids: list[int]) -> np.ndarray:
        end = self.tokenizer.eos_token_id
        return np.array(ids + ([] if end is None or ids[-1:] == [end] else [end]), np.uint32) | FLAG

    def _conversation(self, conversation: Conversation, is_of_a_pair: bool) -> tuple[np.ndarray, bool]:
        messages, rule = conversation.messages, "auto" if is_of_a_pair else self._train_on
        allowed = (None, IN_PROMPT) if rule == "assistant" else (None,)
        said = [at for at, one in enumerate(messages) if at and one["role"] == "assistant"]
        said = [at for at in said if messages[at]["content"].strip() or "tool_calls" in messages[at]]
        turns = [at for at in (said[-1:] if rule == "last" else said) if messages[at].get(TRAINS) in allowed]
        if not turns and not (rule == "all" and said):
            return np.zeros(0, np.uint32), False
        start, rendered = self._rendered(conversation, turns)
        found = self._ids(rendered.text)
        ids, offsets = np.array(found.ids, np.uint32), np.array(found.offsets).reshape(-1, 2)
        trains = np.zeros(len(ids), bool)
        for begin, end in rendered.spans:
            own = np.flatnonzero((offsets[:, 1] > begin) & (offsets[:, 0] < end))
            # A header's token may have swallowed the space that the answer begins with.
            trains[own[1:] if len(own) and offsets[own[0], 0] < begin and ids[own[0]] in self._added else own] = True
        last = np.flatnonzero(trains)[-1:]
        if len(last) and turns[-1] == len(messages) - 1 and ids[last[0]] not in self._added:
            # Without a token that ends its turn, a model never learns to stop.
            ends = (self.template.ends if self.template else []) or self._stops[-1:]
            ids, trains = (
                np.append(ids[: last[0] + 1], ends[:1]),
                np.append(trains[: last[0] + 1], [True] * len(ends[:1])),
            )
        tokens = np.concatenate([start, ids.astype(np.uint32) | (trains.astype(bool) | (rule == "all")) * FLAG])
        return tokens.astype(np.uint32), rendered.lacks_system

    def _rendered(self, conversation: Conversation, turns: list[int]) -> tuple[list[int], Rendered]:
        """Also returns the tokens that go before the text."""
        *asked, answer = conversation.messages
        if self.template and asked[0]["role"] != "text":
            ends = [self.tokenizer.decode(one) for one in self.template.ends]
            if conversation.joint == "" and (found := [one for one in ends if one in asked[-1]["content"]]):
                raise RowError(
                    f"its prompt has {found[0]}, and so is in the chat template already. Set text.template=none"
                )
            return [], self.template.render(conversation, turns)
        prompt = _joined(conversation, asked)
        return self.start, Rendered(prompt + answer["content"], [(len(prompt), len(prompt) + len(answer["content"]))])


def _joined(conversation: Conversation, asked: Sequence[Mapping[str, Any]]) -> str:
    if conversation.joint is None:
        raise RowError(f"it is a conversation, and {_NO_TEMPLATE}")
    return "\n\n".join(one["content"] for one in asked) + conversation.joint


def _key(texts: Sequence[str]) -> int:
    """Copies may differ in their letter case and their spaces."""
    return digest_of("\0".join(" ".join(text.casefold().split()) for text in texts).encode(errors="replace"))
