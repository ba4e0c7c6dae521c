"""The trained tokens under real chat templates, which are read from TRL's package."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from support import text
from trainer.config.data import DataConfig
from trainer.errors import UserError
from trainer.text.checkpoints import Description
from trainer.text.encoding import FLAG, Encoder
from trainer.text.reading.forms import example_in
from trainer.text.reading.streams import RowError

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# What each family's answers are to begin and end with: within a conversation, and at its end.
FAMILIES = {
    "llama3": ("{}<|eot_id|>",) * 2,
    "llama3_2": ("{}<|eot_id|>",) * 2,
    "llama3_1_v2": ("{}<|eot_id|>",) * 2,
    "qwen2_5": ("{}<|im_end|>",) * 2,
    "qwen3": ("{}<|im_end|>", "<think>\n\n</think>\n\n{}<|im_end|>"),
    "gemma3": ("{}<end_of_turn>",) * 2,
    "phi3": ("{}<|end|>",) * 2,
    "mistral_7b_v0_3": (" {}</s>",) * 2,
    "cohere2": ("{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",) * 2,
    "deepseek_r1_distill": ("{}<\uff5cend\u2581of\u2581sentence\uff5c>",) * 2,
    "gptoss": ("<|channel|>final<|message|>{}<|end|>", "<|channel|>final<|message|>{}<|return|>"),
    "smollm2": ("{}<|im_end|>",) * 2,
    "tinyllama": ("{}</s>",) * 2,
}
# The user repeats an answer, and an answer is a role's name: a search for the text would go wrong.
ANSWERS = ["assistant", "<b>red</b> cat", "red"]
TURNS = [
    {"role": "system", "content": "one two"},
    *(
        {"role": role, "content": said}
        for one in ANSWERS
        for role, said in (("user", f"say {one}"), ("assistant", one))
    ),
]
TOOLS = [{"name": "get", "description": "Gets", "parameters": {"type": "object", "properties": {}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "get", "arguments": '{"x": 1}'}}
WITH_A_CALL = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "get", "content": "the result"},
    {"role": "assistant", "content": "two"},
]


def encoder_for(family, train_on="auto"):
    template = (TEMPLATES / f"{family}.jinja").read_text()
    specials = {"<s>", "</s>", *re.findall(r"<\|[\w:]+\|>|<\uff5c[^\uff5c]+\uff5c>|<(?:start|end)_of_\w+>", template)}
    words = text.tokenizer(template, sorted(specials), "</s>", bos_token="<s>")
    return Encoder(Description(None, words, None), None, 4096, train_on)


def tokens_of(encoder, row):
    return encoder.encode(example_in(row, "language_model", DataConfig()), False).tokens


def trained(encoder, row):
    """The texts of the runs of trained tokens."""
    runs = [[]]
    for token in tokens_of(encoder, row).tolist():
        runs[-1].append(token - int(FLAG)) if token >= FLAG else runs.append([])
    return [encoder.tokenizer.decode(run) for run in runs if run]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_answer_trains_with_the_token_that_ends_it_and_nothing_else_does(family):
    encoder, (within, last) = encoder_for(family), FAMILIES[family]
    assert trained(encoder, {"messages": TURNS}) == [*map(within.format, ANSWERS[:-1]), last.format(ANSWERS[-1])]
    assert encoder.tokenizer.decode(encoder.template.ends[0]) in last
    if "strftime_now" not in encoder.tokenizer.chat_template:
        expected = encoder.tokenizer.apply_chat_template(TURNS)["input_ids"]
        assert (tokens_of(encoder, {"messages": TURNS}) & ~FLAG).tolist() == expected


@pytest.mark.parametrize("family", ["llama3", "qwen2_5", "gemma3", "phi3", "tinyllama"])
def test_the_same_tokens_train_as_by_the_marks_in_trls_training_template(family):
    encoder, marked = encoder_for(family), (TEMPLATES / f"{family}_training.jinja").read_text()
    theirs = encoder.tokenizer.apply_chat_template(TURNS, chat_template=marked, return_assistant_tokens_mask=True)
    wanted = [one for one, trains in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True) if trains]
    # TRL also trains what follows a turn's end, which a model never writes.
    assert "".join(trained(encoder, {"messages": TURNS})) == re.sub(
        r"(?<=>)\n(</s>)?", "", encoder.tokenizer.decode(wanted)
    )


@pytest.mark.parametrize(
    "family", ["llama3_1", "qwen3", "mistral_nemo", "gptoss", "deepseekv3", "gemma4", "muse_glimmer"]
)
def test_a_tool_call_trains_whole_and_its_result_does_not(family):
    call, answer = trained(encoder_for(family), {"messages": WITH_A_CALL, "tools": TOOLS})
    assert re.search(r"get.*x.*1.*>$", call, re.DOTALL) and "\\" not in call
    assert "two" in answer and "result" not in call + answer


def test_a_template_that_would_drop_a_tool_call_is_refused():
    with pytest.raises(RowError, match="leaves out the tool call in turn 2"):
        trained(encoder_for("smollm2"), {"messages": WITH_A_CALL})


def test_a_template_that_drops_the_answers_is_refused():
    with pytest.raises(UserError, match="leaves out the assistant's text"):
        trained(encoder_for("idefics2"), {"messages": TURNS})


def test_the_tokens_do_not_depend_on_the_day():
    encoder = encoder_for("llama3_2")
    assert "01 Jan 2025" in encoder.tokenizer.decode((tokens_of(encoder, {"messages": TURNS}) & ~FLAG).tolist())


def test_train_on_and_a_turns_weight_choose_the_turns():
    ended = [f"{one}<|im_end|>" for one in ANSWERS]
    prompted = {"prompt": TURNS[:-1], "completion": TURNS[-1:]}
    weighted = {"messages": [one | {"weight": int(at != 4)} for at, one in enumerate(TURNS)]}
    assert trained(encoder_for("smollm2", "last"), {"messages": TURNS}) == ended[-1:]
    assert trained(encoder_for("smollm2"), prompted) == ended[-1:]
    assert trained(encoder_for("smollm2", "assistant"), prompted) == ended
    assert trained(encoder_for("smollm2", "assistant"), weighted) == ended[::2]
    assert (tokens_of(encoder_for("smollm2", "all"), {"messages": TURNS}) >= FLAG).all()


def test_a_template_without_an_end_token_gets_one_so_that_the_model_learns_to_stop():
    bare = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    bare += "{{ '### assistant:\n' * add_generation_prompt }}"
    encoder = Encoder(Description(None, text.tokenizer(bare), None), None, 4096, "auto")
    assert trained(encoder, {"messages": TURNS}) == [*ANSWERS[:-1], "red<|done|>"]
