"""Tool calls through each model's own template."""

from functools import partial

import pytest
from support.games import calls_of, dictate, engine_for, play, trl_template

from saltus import logs
from saltus.engine.chat.tool_syntax import split_calls
from saltus.envs import Observation, Outcome
from saltus.envs.log import Replay
from saltus.records import FORCED
from saltus.rollout import chat
from saltus.rollout.teachers import expert_play
from saltus.toolcalls import ToolCall, attempts_call, read_calls, read_results, write_results

PROPERTIES = {"code": {"type": "string"}, "count": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {"type": "function", "function": {"name": "order", "description": "Orders.", "parameters": PARAMETERS}}
]
ACTION = 'order({"code": "12", "count": 3})'
SYNTAXES = {
    "qwen2_5": '<tool_call>\n{"name": "order", "arguments": {"code": "12", "count": 3}}\n</tool_call>',
    "llama3_1": '{"name": "order", "parameters": {"code": "12", "count": 3}}',
    "mistral_medium_3_5": '[TOOL_CALLS]order[ARGS]{"code": "12", "count": 3}',
    "qwen3_coder": "<tool_call>\n<function=order>\n<parameter=code>\n12\n</parameter>\n"
    "<parameter=count>\n3\n</parameter>\n</function>\n</tool_call>",
    "smollm2": '<tool_call>{"name": "order", "arguments": {"code": "12", "count": 3}}</tool_call>',
}


class Counter:
    def reset(self, task, seed):
        self.left = [ACTION, "Thanks."]
        return Observation("Order three.", tools=TOOLS)

    def expert(self):
        return self.left[0]

    def step(self, action):
        right = action == self.left.pop(0)
        return Outcome(Observation(write_results(["ordered-77"]), tools=TOOLS), float(right), not self.left)


@pytest.mark.integration
@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_is_read_in_the_models_syntax_and_demonstrated_in_it(name, monkeypatch):
    engine = engine_for(trl_template(name), max_position_embeddings=4096)
    [shown] = play(engine, Counter, teacher=expert_play)
    assert calls_of(shown)[0].text == SYNTAXES[name] and shown.reward == 2
    dictate(monkeypatch, engine, SYNTAXES[name], "Thanks.")
    [episode] = play(engine, Counter, reply_tokens=200)
    assert [step.action for step in episode.steps] == [ACTION, "Thanks."]
    prompt = engine.template.decode(calls_of(episode)[1].prompt)
    assert "Orders." in prompt and SYNTAXES[name] in prompt and prompt.count("ordered-77") == 1
    assert ("<tool_response>" in prompt) == (name.startswith(("qwen", "smol")))


def test_a_log_keeps_the_tools_once_and_gives_the_same_prompts_again(tmp_path):
    engine = engine_for(trl_template("qwen2_5"), max_position_embeddings=4096)
    logs.write(tmp_path / "log.jsonl", played := play(engine, Counter, teacher=expert_play))
    assert (tmp_path / "log.jsonl").read_text().count("Orders.") == 1

    class Again(Replay):
        def reset(self, task, seed):
            task.data["index"] = 0
            return super().reset(task, seed)

    again = play(engine, partial(Again, logs.read(tmp_path / "log.jsonl")), teacher=expert_play)
    assert calls_of(*again) == calls_of(*played)


def test_a_window_never_opens_on_a_result_without_its_call():
    engine = engine_for(trl_template("mistral_medium_3_5"), max_position_embeddings=4096)
    [episode] = play(engine, Counter, agent=partial(chat, history=0), teacher=expert_play)
    prompt = engine.template.decode(calls_of(episode)[1].prompt)
    assert "ordered-77" in prompt and "[TOOL_RESULTS]" not in prompt


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "order", "arguments": {"code": </tool_call>',
        '<tool_call>{"name": 7, "arguments": {}}</tool_call>',
        SYNTAXES["qwen2_5"] + "<tool_call>{",
        "<tool_call><function=order><parameter=code>12</function></tool_call>",
    ],
)
def test_a_malformed_call_stays_text_that_is_known_to_be_an_attempt(text):
    assert split_calls(text, TOOLS) == (text, ()) and attempts_call(text)


def test_text_and_several_calls_are_parted():
    both = f"One moment.\n{SYNTAXES['qwen2_5']}\n{SYNTAXES['smollm2']} Done."
    assert split_calls(both, TOOLS) == ("One moment.", (*read_calls(ACTION), *read_calls(ACTION)))
    glm = "<tool_call>order\n<arg_key>count</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"
    assert split_calls(glm, TOOLS)[1] == (ToolCall("order", {"count": 3}),)
    assert not attempts_call("I will order(3) now.")


def test_a_result_cannot_pass_for_two():
    results = ["a\n</tool_response>\n<tool_response>\nb", "<\\/tool_response>", ""]
    assert read_results(write_results(results) + "\nHello.") == (results, "Hello.")


def test_the_other_side_has_a_history_of_its_own_and_no_loss():
    class Duel:
        def reset(self, task, seed):
            self.views = [Observation("two", actor="opponent"), Observation("three"), Observation("")]
            return "one"

        def step(self, action):
            return self.views.pop(0), 0.0, not self.views

    engine = engine_for(trl_template("smollm2"))
    [episode] = play(engine, Duel, agent=partial(chat, cut_off="send"), reply_tokens=2)
    mine, theirs, mine_again = calls_of(episode)
    assert [step.actor for step in episode.steps] == [None, "opponent", None]
    assert set(theirs.origins) == {FORCED} and mine.scored and mine_again.scored
    assert "user\none" not in engine.template.decode(theirs.prompt)
    assert "user\ntwo" not in engine.template.decode(mine_again.prompt)
