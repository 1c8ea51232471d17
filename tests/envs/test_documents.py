"""The rules of `documents`."""

import asyncio
import json
import math

import pytest
from support.endpoints import endpoint
from support.harness import assert_learns
from support.papers import MILL, begun, files_in, write_pdf
from support.runs import refusal
from support.third_party import ONE_UPDATE, assert_sound, play_out

from saltus import SaltusError
from saltus.cli import main
from saltus.endpoint import EndpointSettings
from saltus.envs.documents import Documents
from saltus.train import train

UNANSWERABLE = {"answer": "Not answerable", "evidence_pages": []}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.mark.parametrize(
    ("row", "actions", "rewards"),
    [
        ({}, ["search mill", "search Ada", "search bridge", "search zebra"], [1, 0, 0, 0]),
        ({"evidence_pages": [4, 5]}, ["search bridge", "fetch 4"], [2, 0]),
        ({}, ["fetch 2", "Fetch: 2.", "search mill"], [1, 0, 0]),
        ({}, ["fetch 4", "fetch 4"], [0.110364, -0.889636]),  # 0.3 exp(-1)
        ({"evidence_pages": [1, 2]}, ["fetch 5"], [0.052132]),  # 0.3 exp(-1.75)
        ({}, ["fetch 0", "fetch 6", "fetch -1"], [-0.5] * 3),
        ({}, ["answer the Ada Vell!"], [5]),
        ({"answers": ["Ada of Vell Hall"]}, ["answer Ada"], [10 / 3]),
        ({}, ["answer Ada Vell, or not answerable"], [-5]),
        ({"answer": "yes"}, ["answer yes it is"], [0]),
        ({"answer": "no one"}, ["answer no"], [0]),
        ({"answer": "yes"}, ["answer Yes."], [5]),
        (UNANSWERABLE, ["search mill", "fetch 2", "fetch 9", "answer not answerable"], [0, 0, 0, 5]),
        (UNANSWERABLE, ["answer it is not answerable"], [10 / 3]),
        (UNANSWERABLE, ["answer not Ada"], [-2]),
    ],
)
def test_the_turn_rewards(tmp_path, row, actions, rewards):
    env = begun(tmp_path, row)
    assert [env.step(action).reward for action in actions] == pytest.approx(rewards, abs=1e-6)


@pytest.mark.parametrize("action", ["", "Ada Vell", "answer", "search", "fetch two", "fetch 2 3"])
def test_a_malformed_turn_ends_the_episode(tmp_path, action):
    last = begun(tmp_path).step(action)
    assert (last.reward, last.terminated, last.valid, last.success) == (-1, True, False, False)
    assert last.signals["f1"] == last.signals["evidence_recall"] == last.signals["pages_read"] == 0


def test_the_last_turn_must_answer_and_the_reading_is_measured(tmp_path):
    env = begun(tmp_path, {"evidence_pages": [2, 4]}, max_steps=3)
    *earlier, last = map(env.step, ["search bridge", "fetch 1", "fetch 2"])
    assert (last.reward, last.truncated, last.terminated) == (-1, True, False)
    assert [outcome.signals for outcome in earlier] == [{}, {}]
    reading = {"pages_read": 3, "evidence_recall": 0.5, "evidence_precision": 1 / 3, "evidence_f1": 0.4}
    assert last.signals == {**reading, "f1": 0, "exact_match": 0}


def test_what_is_shown(tmp_path, caplog):
    env = begun(tmp_path, page_chars=23, results=2)
    assert "whose end is never shown: 2" in caplog.text
    assert env.opening.content == "The document has 5 pages. Who built the mill?"
    seen = env.step("search bridge report tolls").observation
    assert (
        seen.content == "Page 5 of 5: Tolls on the bridge wer [cut]\n\nPage 1 of 5: Contents of the report."
    )
    assert seen.state == env.step("fetch 1").observation.state != env.opening.state


def test_without_fetch(tmp_path):
    env = begun(tmp_path, fetch=False)
    assert "fetch" not in env.instructions and "fetch" in Documents().instructions
    assert env.step("fetch 2").reward == -1


@pytest.mark.parametrize(
    ("question", "page", "fetch", "moves"),
    [
        ("Who is on page 2?", 2, True, ["fetch 2"]),
        ("Who built the mill?", 2, True, ["search built mill"]),
        ("Who built the mill?", 3, True, ["search built mill", "fetch 3"]),
        ("Who built the mill?", 3, False, ["search built mill", "search built"]),
        ("Who built the mill?", 5, True, ["search built mill", "search built"]),
    ],
)
def test_the_expert_moves_as_a_reader_could(tmp_path, question, page, fetch, moves):
    env, actions = begun(tmp_path, {"question": question, "evidence_pages": [page]}, fetch=fetch), []
    play_out(env, env.tasks("train")[0], lambda env, seen: actions.append(env.expert()) or actions[-1])
    assert actions == [*moves, "answer Ada Vell"]


def test_generated_questions_need_the_moves_that_their_kind_says():
    env, lengths = Documents(), set()
    for task in env.tasks("test")[:60]:
        *moves, last = play_out(env, task)
        assert last.success and last.signals["evidence_recall"] == 1
        assert task.data["answers"][0] in moves[-1].observation.content
        lengths.add((env.details()["kind"], len(moves)))
    assert lengths == {("page", 1), ("search", 1), ("next", 2)}


@pytest.mark.parametrize("settings", [{}, {"show": "image", "fetch": False}])
def test_it_passes_the_checkup(settings):
    assert_sound("documents", **settings)


def test_a_judge_decides_only_what_rules_cannot(tmp_path, caplog):
    def judged(answer):
        last = begun(tmp_path, judge=EndpointSettings(model="judge", base_url=url)).step(f"answer {answer}")
        return (asyncio.run(last) if asyncio.iscoroutine(last) else last).signals["judged"]

    grades = {"Mrs Vell": "Grade: 10", "Bob": "Grade: 0", "Eve": "Who can say?"}
    with endpoint(lambda prompt: grades[prompt.split("given: ")[1].split("\n")[0]]) as (url, requests):
        assert [judged(answer) for answer in ("Ada Vell", "not answerable", "Mrs Vell", "Bob")] == [
            1,
            0,
            1,
            0,
        ]
        assert len(requests) == 2 and "Reference: Ada Vell" in requests[0]["messages"][0]["content"]
        assert math.isnan(judged("Eve")) and "left out of the judged accuracy" in caplog.text


def reader(prompt):
    if "Grade" in prompt:
        return "Grade: 10"
    return "<think>There.</think>answer Ada" if "Page 2" in prompt else "search mill"


def speaking(url, table="endpoint"):
    return [f"--set={table}.base_url={url}", f"--set={table}.model=scripted"]


def test_eval_prints_the_means(tmp_path, capsys):
    rows = [MILL, MILL | {"question": "Whose mill?", "evidence_pages": [2, 3], "split": "test"}]
    settings = [f"--set={key}={value}" for key, value in files_in(tmp_path, rows).items()]
    with endpoint(reader) as (url, _):
        main(["eval", "documents", *settings, *speaking(url), *speaking(url, "env.judge")])
    means = json.loads(capsys.readouterr().out)["signals"]
    expected = {"f1": 2 / 3, "exact_match": 0, "judged": 1, "pages_read": 1, "evidence_recall": 0.5}
    assert means.items() >= (expected | {"evidence_precision": 1, "evidence_f1": 2 / 3}).items()


def test_eval_answers_one_question(tmp_path, capsys):
    asking = [f"--set=document={write_pdf(tmp_path / 'a.pdf')}", "--set=question=Who built the mill?"]
    with endpoint(reader) as (url, _):
        main(["eval", "documents", *asking, *speaking(url)])
    assert capsys.readouterr().out == "Answer: Ada\nPages visited: 2\n"
    assert "go together" in refusal(capsys, "eval", "documents", asking[0])
    assert "did you mean" in refusal(capsys, "eval", "documents", "--set=sede=1")


def test_a_run_answers_one_question_and_none_trains_on_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 2)
    train("documents", ONE_UPDATE | {"warmup.updates": 1}, out=(run := tmp_path / "run"))
    asking = {"document": write_pdf(tmp_path / "a.pdf"), "question": "Who built the mill?"}
    arguments = ["eval", str(run), *(f"--set={key}={value}" for key, value in asking.items())]
    main(arguments)
    assert "\nPages visited: " in capsys.readouterr().out
    assert "ran out of room" in refusal(
        capsys, *arguments, "--set=agent.cut_off=end", "--set=rollout.reply_tokens=1"
    )
    with pytest.raises(SaltusError, match="no known answer to train on"):
        train("documents", ONE_UPDATE | {"env": asking}, out=tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["documents", "alden"])
def test_a_tiny_model_learns_from_the_rewards(recipe, tmp_path):
    changes = {
        "agent.system": "",
        "rollout": {"tasks": 8, "reply_tokens": 4},
        "warmup": {"updates": 55, "episodes": 32, "learning_rate": 2e-3},
        "train": {"updates": 90, "learning_rate": 5e-4},
        "eval.tasks": 100,
    }
    if recipe == "alden":
        changes["rollout"]["tasks"] = 48
    assert_learns(recipe, changes, tmp_path, margin=0.2)


@pytest.mark.integration
def test_alden_is_more_than_ppo(tmp_path):
    """Each of its parts changes the weights that a few updates leave."""
    (agent := tmp_path / "agent.py").write_text(
        "async def twice(env, model):\n"
        "    while not env.done:\n"
        "        asked = [{'role': 'user', 'content': 'Go.'}, {'role': 'assistant', 'content': 'Yes.'}]\n"
        "        asked *= len(env.steps)\n"
        "        asked += [{'role': 'user', 'content': env.observation.content}]\n"
        "        await env.step((await model.chat(asked, choices=['search Ann', 'search Bob'])).action)\n"
    )
    common = ONE_UPDATE | {"deterministic": True, "agent.name": f"{agent}:twice", "warmup.updates": 0}
    common |= {"train.updates": 2, "rollout.tasks": 4, "rollout.group_size": 1, "critic.head_start": 0}
    without = [{}, {"credit.token_reward": None}, {"credit.level": "token"}, {"objective.anchor.weight": 0}]
    for number, changes in enumerate(without):
        train("alden", common | changes, out=tmp_path / str(number))
    assert len({(tmp_path / f"{at}/model/model.safetensors").read_bytes() for at in range(4)}) == 4
