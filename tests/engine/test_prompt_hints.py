"""A recorded prompt can be edited token by token, under any chat template."""

import datetime

import pytest
from support.games import tokenizer_for, trl_template

from saltus import Call
from saltus.engine.chat.prompt_hints import replace_last, span_of, with_hint
from saltus.engine.chat.template import Template
from saltus.engine.models.tiny import TEMPLATE

NAMES = [
    "smollm2",
    "qwen2_5",
    "qwen3",
    "qwen3_6",
    "llama3",
    "llama3_1",
    "gemma3",
    "phi4",
    "mistral",
]
PARAMETERS = {"type": "object", "properties": {}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds.", "parameters": PARAMETERS}}]


def template_of(text):
    return Template(tokenizer_for(text), [], datetime.date(2025, 1, 2), {})


def hinted(template, messages, tools=None):
    call = Call(template.encode(template.render(messages, tools), opening=True), (7, 8), "ss", (-1.0, -1.0))
    hinted_call = with_hint(template, call, "Psst.")
    assert (hinted_call.reply, hinted_call.origins, hinted_call.logprobs) == (call.reply, call.origins, ())
    return template.decode(hinted_call.prompt)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "first", [[], [{"role": "system", "content": "You are kind."}]], ids=["user", "system"]
)
def test_a_hint_reads_as_if_the_first_message_began_with_it(name, first):
    template = template_of(trl_template(name))
    messages = [*first, {"role": "user", "content": "one two"}]
    written = [{**messages[0], "content": f"Psst.\n\n{messages[0]['content']}"}, *messages[1:]]
    assert hinted(template, messages) == template.render(written)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "first", [[], [{"role": "system", "content": "You are kind."}]], ids=["user", "system"]
)
def test_with_tools_a_hint_still_follows_a_role_header(name, first):
    template = template_of(trl_template(name))
    messages = [*first, {"role": "user", "content": "one two"}]
    before, _, after = hinted(template, messages, TOOLS).partition("Psst.\n\n")
    assert before + after == template.render(messages, TOOLS)
    assert any(role in before for role in ("system", "user", "[INST]")) and "one two" in after
    assert before.endswith(("\n", ">", "] ", "]")), before


def test_a_hint_cannot_close_the_message():
    template = template_of(TEMPLATE)
    call = Call(template.encode(template.render([{"role": "user", "content": "one"}])), (7,), "s")
    assert with_hint(template, call, "<|end|>").prompt.count(template.end_token) == 1


@pytest.mark.parametrize("word", ["two", "wo", "café", "日本", "🙂"])
def test_spans_and_replacements_hold_whole_characters(word):
    template, text = template_of(TEMPLATE), "one two café 日本🙂 two café 日本🙂 three"
    ids, start = template.encode(text), text.rindex(word)
    assert template.decode(ids[span_of(template, ids, start, start + len(word))]) == (
        " two" if "wo" in word else word
    )
    assert (
        template.decode(replace_last(template, ids, word, "X"))
        == f"{text[:start]}X{text[start + len(word) :]}"
    )
    assert replace_last(template, ids, "four", "X") is None
