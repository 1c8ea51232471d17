"""A turn of a long episode costs what is new in it, and its prompt is that of the whole history."""

import datetime
import random
import re
from functools import partial
from importlib.resources import files
from types import SimpleNamespace

import pytest
from support.games import Talk, calls_of, engine_for, play, tokenizer_for, trl_template
from support.vision import picture

from saltus import SaltusError
from saltus.engine.chat import transcript as transcripts
from saltus.engine.chat.locality import reach_of
from saltus.engine.chat.template import Template
from saltus.engine.chat.tool_syntax import as_message
from saltus.engine.chat.transcript import Transcript
from saltus.toolcalls import ToolCall

TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {}}}]
TEXTS = ["one", "one", " two\n", "", "x<|im_end|>y", "é three", "<tool_response>a</tool_response>"]
SOURCES = {
    path.name.removesuffix(".jinja"): path.read_text(encoding="utf-8")
    for path in (files("trl") / "chat_templates").iterdir()
    if path.name.endswith(".jinja") and "training" not in path.name
}
# Leaves out those that take only lists of parts, those with channels, and later versions of a template.
TEXT_TEMPLATES = sorted(
    name for name in SOURCES if not re.search(r"idefics|llava|smolvlm|gptoss|inkling|muse|_v\d", name)
)


def template_of(source, **options):
    return Template(tokenizer_for(source), [], datetime.date(2024, 2, 29), options)


def looping(body, before=""):
    turn = "<|im_start|>{{ m.content }}<|im_end|>"
    invitation = "{% if add_generation_prompt %}<|im_start|>{% endif %}"
    return before + "{% for m in messages %}" + body + turn + "{% endfor %}" + invitation


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(transcripts, "_TRIAL_PROMPTS", 0)


def conversation(rng, turns, tools):
    """Yields the same list after each turn, with runs of tool calls, and now and then an edit in place."""
    messages = [{"role": "system", "content": "Rules."}] * rng.randrange(2)
    messages.append({"role": "user", "content": "Go."})
    calling = False
    for turn in range(turns):
        yield messages
        calling ^= bool(tools) and rng.random() < 0.2
        calls = [ToolCall("find", {"a": 1, "b": "x"})] * calling * rng.choice([1, 1, 1, 2])
        reply = as_message(rng.choice(["", f"<think>why {turn}</think>"]) + rng.choice(TEXTS), calls, turn)
        messages.append(reply)
        for call in reply.get("tool_calls", ()):
            messages.append({"role": "tool", "tool_call_id": call["id"], "name": "find", "content": "found"})
        if not calls or rng.random() < 0.1:
            messages.append({"role": "user", "content": rng.choice(TEXTS)})
        if rng.random() < 0.08:
            rng.choice(messages)["content"] = f"edited {turn}"
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if rng.random() < 0.04 and len(replies) > 1:
            i = rng.randrange(len(replies) - 1)
            del messages[replies[i] : replies[i + 1]]


def outcome(render, messages, tools):
    try:
        return render(messages, tools)
    except SaltusError as error:
        return str(error)


def assert_as_whole(template, seed, turns, tools):
    transcript, reach = Transcript(template), template.reach
    for messages in conversation(random.Random(seed), turns, tools):
        assert outcome(transcript.render, messages, tools) == outcome(template.render, messages, tools)
    assert template.reach == reach


@pytest.mark.integration
@pytest.mark.usefixtures("no_trials")
@pytest.mark.parametrize("name", TEXT_TEMPLATES)
def test_random_conversations_give_the_text_of_the_whole_history(name):
    if reach_of(SOURCES[name], {}) != "any":
        template = template_of(SOURCES[name])
        assert_as_whole(template, name, 30, None)
        assert_as_whole(template, name, 30, TOOLS)


def dialogue(turns):
    messages = [{"role": "user", "content": "Go."}]
    for turn in range(turns):
        messages.append({"role": "assistant", "content": f"<think>why</think>answer {turn}"})
        messages.append({"role": "user", "content": f"question {turn}"})
    return messages


def tool_run(turns):
    messages = [{"role": "user", "content": "Go."}]
    for turn in range(turns):
        messages.append(as_message("<think>why</think>", [ToolCall("find", {"a": 1, "b": turn})], turn))
        messages.append({"role": "tool", "content": f"result {turn}"})
    return messages


@pytest.mark.usefixtures("no_trials")
@pytest.mark.parametrize(
    "change",
    [
        lambda messages, tools: messages[11]["tool_calls"][0]["function"].update(arguments={"b": 5, "a": 1}),
        lambda messages, tools: messages[11]["tool_calls"][0]["function"]["arguments"].update(a=True),
        lambda messages, tools: messages[12].update(content="edited"),
        lambda messages, tools: messages.append({"role": "user", "content": "Drops all reasoning."}),
        lambda messages, tools: messages.__delitem__(slice(-6, None)),
        lambda messages, tools: tools.append({"function": {"name": "other"}}),
    ],
)
def test_a_change_to_the_middle_of_the_prompt_is_seen(change):
    template, messages, tools = template_of(trl_template("qwen3")), tool_run(20), [*TOOLS]
    messages[1]["content"] = messages[-6]["content"] = ""
    transcript = Transcript(template)
    before = transcript.render(messages, tools)
    change(messages, tools)
    assert before != transcript.render(messages, tools) == template.render(messages, tools)


@pytest.mark.parametrize(
    "source",
    [
        looping("{{ loop.index }}"),
        looping("{% if loop.index0 == 100 %}!{% endif %}"),
        looping("{% if loop.index0 % 2 %}!{% endif %}"),
        looping("{% set n = loop.revindex %}{% if n > 50 %}old{% endif %}"),
        looping("{{ loop.cycle('a', 'b', 'c') }}"),
        looping("{% if m.content == 'rare' %}{% break %}{% endif %}"),
        looping("{% if m == messages[-1] %}!{% endif %}"),
        looping("{% if m.content == last %}!{% endif %}", "{% set last = messages[-1].content %}"),
        looping("{{ messages[loop.index0 - 20] }}"),
        looping("", "{% if messages | length > 200 %}Long.{% endif %}"),
        looping("", "{% set messages = messages[-100:] %}"),
        looping("", "{{ messages | selectattr('name') | list | length }}"),
        looping("", looping("")),
        looping(
            "{% if m.content == 'rare' %}{% set ns.seen = true %}{% endif %}{{ ns.seen }}",
            "{% set ns = namespace(seen=false) %}",
        ),
        looping(
            "{{ count() }}",
            "{% set ns = namespace(n=0) %}"
            "{% macro count() %}{% set ns.n = ns.n + 1 %}{{ ns.n }}{% endmacro %}",
        ),
    ],
)
def test_a_template_that_could_pass_a_trial_and_differ_later_is_rendered_whole(source):
    assert template_of(source).reach == "any"


@pytest.mark.usefixtures("no_trials")
def test_images_keep_their_places():
    tokenizer = tokenizer_for(trl_template("qwen2_5_vl").replace("<|image_pad|>", "<|eot_id|>"))
    vision = SimpleNamespace(placeholder=tokenizer.convert_tokens_to_ids("<|eot_id|>"))
    template, messages = Template(tokenizer, [], datetime.date(2024, 2, 29), {}, vision), dialogue(30)
    for i, message in enumerate(messages[::2]):
        message["content"] = ["Page", picture(i % 3)]
    transcript = Transcript(template)
    for length in range(1, len(messages), 2):
        if length == 45:
            messages[10]["content"][1] = picture(4)
        assert transcript.render(messages[:length]) == template.render(messages[:length])
    assert template.reach == "neighbours"


def test_numbered_images_are_rendered_whole():
    source = trl_template("qwen2_5_vl")
    assert [reach_of(source, {"add_vision_id": on}) for on in (False, True)] == ["neighbours", "any"]


@pytest.mark.parametrize(("trials", "noticed"), [(32, 27), (0, 51)])
def test_a_difference_ends_the_use_of_windows(monkeypatch, caplog, trials, noticed):
    monkeypatch.setattr(transcripts, "_TRIAL_PROMPTS", trials)
    template = template_of(looping("{{ loop.index }}"))
    template.reach = "neighbours"
    transcript, messages = Transcript(template), dialogue(30)
    for length in range(1, len(messages), 2):
        text = transcript.render(messages[:length])
        if length >= noticed:
            assert text == template.render(messages[:length]) and template.reach == "any"
    assert caplog.text.count("rendered whole") == 1


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_think"])
def test_ids_are_those_of_the_latest_remembered_text_and_the_rest_tokenised_whole(monkeypatch, name):
    monkeypatch.setattr(transcripts, "LONG_TEXT", 50)
    template = template_of(trl_template(name))
    transcript, written, rng = Transcript(template), [("", ())], random.Random(0)
    for messages in conversation(rng, 40, TOOLS):
        text = transcript.render(messages, TOOLS)
        earlier, ids = next(entry for entry in reversed(written) if text.startswith(entry[0]))
        prompt = transcript.encode(text)
        assert prompt == ids + template.encode(text[len(earlier) :], opening=not earlier)
        written.append((text + "one<|im_end|>", (*prompt, 7, 8, template.end_token)))
        transcript.remember(*written[-1])


def count_work(monkeypatch, template):
    """Lists of how many messages each rendering took, and how many characters each tokenising."""
    rendered, tokenised, render, encode = [], [], template.render, template.encode
    monkeypatch.setattr(template, "render", lambda m, tools=None: rendered.append(len(m)) or render(m, tools))
    monkeypatch.setattr(
        template, "encode", lambda text, opening=False: tokenised.append(len(text)) or encode(text, opening)
    )
    return rendered, tokenised


@pytest.mark.integration
@pytest.mark.usefixtures("no_trials")
@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3"])
@pytest.mark.parametrize(("make", "tools"), [(dialogue, None), (tool_run, TOOLS)])
def test_the_work_of_a_turn_does_not_grow(monkeypatch, name, make, tools):
    source = trl_template(name).replace("<end_of_turn>", "<|im_end|>")  # One that the tokenizer has.
    template, messages = template_of(source), make(150)
    transcript = Transcript(template)
    rendered, tokenised = count_work(monkeypatch, template)
    for length in range(1, len(messages), 2):
        text = transcript.render(messages[:length], tools)
        transcript.remember(text + "<think>dropped", transcript.encode(text))
    # The whole history would take 150 messages a turn, on average.
    assert sum(rendered) < 25 * 150
    assert sum(tokenised[-50:]) < 500 * 50


def test_an_episode_has_the_same_prompts_for_less_work(monkeypatch):
    engine = engine_for("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    rendered, _ = count_work(monkeypatch, engine.template)
    talk = partial(Talk, ["one", "two", "three"] * 15, ["x", "y"])
    monkeypatch.setattr(transcripts, "_TRIAL_PROMPTS", 0)
    prompts = [call.prompt for call in calls_of(*play(engine, talk, max_turns=45))]
    work = sum(rendered)
    engine.template.reach = "any"
    assert prompts == [call.prompt for call in calls_of(*play(engine, talk, max_turns=45))]
    assert len(prompts) == 45 and 2 * work < sum(rendered) - work
