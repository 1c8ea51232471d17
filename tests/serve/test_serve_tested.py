"""A run is served as it was tested."""

import json
import shutil
from pathlib import Path

import pytest
from support.models import make_engine, random_model
from support.runs import Doors

from saltus import logs
from saltus.envs import Observation
from saltus.serve import tested
from saltus.serve.model import ServedModel
from saltus.serve.protocol import ApiError, Chat
from saltus.toolcalls import ToolCall, write_calls
from saltus.train import serving, train


class Signposts(Doors):
    instructions = "Find the way."


class Shifting(Signposts):
    def reset(self, task, seed):
        super().reset(task, seed)
        return Observation("room", (f"door {task.id[-1]}", " the stairs "))


def said(role, content):
    return {"role": role, "content": content}


def ask(served, messages, **options):
    chat = Chat.read(json.dumps({"model": served.name, "messages": messages, **options}).encode())
    return served.engine.run(served.answer(chat, lambda _: None, False))


def trained(folder, env, **agent):
    (folder / "recipe.toml").touch()
    changes = {"model.name": "tiny", "env.name": env, "train.updates": 1, "rollout.tasks": 1, "eval.tasks": 3}
    train(folder / "recipe.toml", changes | {"agent": agent, "eval.every": 0}, out=folder / "run")
    return folder / "run"


@pytest.mark.parametrize(
    "agent",
    [
        {"history": "full"},
        {"history": 0, "instruction": "Be bold."},
        {"history": 0, "reasoning_tokens": 3},
    ],
)
def test_a_client_gets_the_very_calls_of_the_test(agent, tmp_path):
    run = trained(tmp_path, Signposts, **agent)
    served = serving.open_served(str(run), {}, None)
    for episode in logs.read(run / "held_out/after.jsonl"):
        for messages in ([], [said("system", Signposts.instructions)]):
            for step in episode.steps:
                answer, call = ask(served, [*messages, said("user", step.observation)]), step.calls[-1]
                assert answer.content == step.action
                assert answer.source.prompt + answer.source.reply == call.prompt + call.reply
                messages += [said("user", step.observation), said("assistant", answer.content)]
    assert ask(served, [said("user", "hall")], choices=["jump"]).content == "jump"
    assert ask(served, [said("user", "hall")], choices=[], max_tokens=1).source.choices is None


def test_choices_that_vary_come_in_the_request(tmp_path):
    run = trained(tmp_path, Shifting)
    served = serving.open_served(str(run), {}, None)
    with pytest.raises(ApiError, match="choices that vary"):
        ask(served, [said("user", "room")])
    for episode in logs.read(run / "held_out/after.jsonl"):
        choices = [f"door {episode.task_id[-1]}", " the stairs "]
        assert ask(served, [said("user", "room")], choices=choices).content == episode.steps[0].action
    assert ask(served, [said("user", "room")], choices=[" a, b "], stop=",").content == " a, b "
    shutil.rmtree(run / "held_out")
    with pytest.raises(ApiError, match="no test episodes"):
        ask(serving.open_served(str(run), {}, None), [said("user", "room")])


def test_a_run_of_the_first_release_keeps_its_choices(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "contract/format_1", tmp_path, dirs_exist_ok=True)
    recipe = tmp_path / "run/recipe.toml"
    recipe.write_text(recipe.read_text().replace("/FOLDER", tmp_path.as_posix()))
    served = serving.open_served(str(tmp_path / "run"), {"agent.history": "full"}, None)
    replies = {ask(served, [said("user", "Ice: down.")], seed=seed).content for seed in range(12)}
    assert len(replies) > 1 and replies <= {"left", "down", "right", "up"} and served.tested.history is None


def test_a_window_of_turns_opens_on_no_result():
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}
    messages = [said("system", "S"), said("user", "a"), call, said("tool", "b"), said("assistant", "c")]
    messages.append(said("user", "d"))
    assert tested.EvalConditions(history=2).apply_to(messages) == messages
    assert tested.EvalConditions(history=0).apply_to(messages) == [messages[0], messages[-1]]
    system, first, *rest = tested.EvalConditions(history=1).apply_to(messages)
    assert (system, first["role"], rest) == (messages[0], "user", messages[-2:]) and "b" in first["content"]


def test_a_choice_that_is_a_call_comes_back_as_one():
    served = ServedModel(make_engine(random_model(max_position_embeddings=4096)), "m")
    tools = [{"type": "function", "function": {"name": "go"}}]
    choices = [write_calls([ToolCall("go", {"to": 1})])]
    assert ask(served, [said("user", "a")], tools=tools, choices=choices).calls == (("go", {"to": 1}),)
    with pytest.raises(ApiError, match="tool_choice cannot"):
        ask(served, [said("user", "a")], tools=tools, choices=choices, tool_choice="required")
