import email.utils
import math
import time
from types import SimpleNamespace

import pytest
from support.endpoints import endpoint, quiz_judge
from support.models import make_engine, random_model
from support.registered import loaded
from support.runs import contents, metrics_of, refusal

from saltus import Episode, SaltusError, Step, logs
from saltus import endpoint as client
from saltus.engine import sampler
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.signals import Judge, Means, Question
from saltus.signals.judges import JudgeSettings, read_answers
from saltus.train import train

BUILT_IN = loaded("signals")

QUESTIONS = [Question("Grade 1", ("1", "10")), Question("Grade 10 uses", ("a", "b", "c"), many=True)]
FORM, GOOD = ("Some text.", QUESTIONS), "Grade 1: 10\nGrade 10 uses: none"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.001)


def remote(url, **settings):
    return Judge(JudgeSettings(model="judge", base_url=url, **settings))


@pytest.mark.parametrize(
    ("reply", "answers"),
    [
        (GOOD, [["10"], []]),
        ("Grade 1: 10, I thought.\r\n- **grade 1:** 1.\r\n**Grade 10 uses**: C, a, a", [["1"], ["c", "a"]]),
        (f"<think>{GOOD}</think>I cannot say.", None),
        ("Grade 1: 7\nGrade 10 uses: a", None),
        ("Grade 1: 1, 10\nGrade 10 uses: a", None),
        ("Grade 1: none\nGrade 10 uses: a", None),
        ("Grade 1: 1\nGrade 10 uses:", None),
        ("Grade 1: 1", None),
        ("", None),
    ],
)
def test_reading_a_reply(reply, answers):
    assert read_answers(reply, QUESTIONS) == answers


def test_a_local_judge_can_always_be_read_unless_the_text_is_too_long():
    tokenizer = tiny_tokenizer()
    engine = make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    long = ("x" * engine.context_length, QUESTIONS)
    *answers, none = Judge(JudgeSettings(), engine).fill(
        [*((f"Text {n}", QUESTIONS) for n in range(3)), long]
    )
    assert none is None and all(one in (["1"], ["10"]) and set(many) <= set("abc") for one, many in answers)


def test_a_local_judge_picks_what_its_model_prefers(monkeypatch):
    tokenizer = tiny_tokenizer()
    engine = make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    wishes = [engine.template.encode(character)[0] for character in "0c,a\n"]
    monkeypatch.setattr(
        sampler, "sample_next_tokens", lambda generations, *_: generations[0].append(wishes.pop(0), 0.0)
    )
    assert Judge(JudgeSettings(), engine).fill([FORM]) == [[["10"], ["c", "a"]]]


def test_busy_and_failing_servers_are_asked_again_after_the_time_that_they_name(monkeypatch):
    waits, sleep = [], client.asyncio.sleep
    # For the client alone, since a server that another test started may sleep on the same loop.
    patched = vars(client.asyncio) | {"sleep": lambda seconds: waits.append(seconds) or sleep(0)}
    monkeypatch.setattr("httpx_retries.retry.asyncio", SimpleNamespace(**patched))
    date = email.utils.formatdate(time.time() + 30, usegmt=True)
    script = [(429, {"Retry-After": "7"}, "busy"), (503, {"Retry-After": date}, ""), (500, {}, ""), GOOD]
    with endpoint(lambda prompt: script.pop(0)) as (url, requests):
        assert remote(url).fill([FORM]) == [[["10"], []]]
    assert list(filter(None, waits)) == [7, pytest.approx(20, abs=10), pytest.approx(0.004, abs=0.0011)]
    assert {(r["path"], r["key"], r["model"]) for r in requests} == {("/v1/chat/completions", None, "judge")}


@pytest.mark.parametrize(
    "bad",
    ["No idea.", (400, {}, "too long"), (500, {}, ""), (200, {}, "<html>"), (200, {}, '{"choices": []}')],
)
def test_one_failure_costs_its_verdict_and_all_stop_the_run(bad):
    with endpoint(lambda prompt: GOOD if "Some" in prompt else bad) as (url, _):
        assert remote(url, retries=1).fill([("Other", QUESTIONS), FORM]) == [None, [["10"], []]]
        with pytest.raises(SaltusError, match="none of the judge's 2 verdicts"):
            remote(url, retries=0).fill([("Other", QUESTIONS)] * 2)


def test_a_refused_key_is_an_error_that_does_not_show_it(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sesame-123")
    with endpoint(lambda prompt: (401, {}, "sesame-123 is wrong")) as (url, requests):
        with pytest.raises(SaltusError, match="401: <key> is wrong"):
            remote(url, key_variable="JUDGE_KEY").fill([FORM])
        assert [request["key"] for request in requests] == ["Bearer sesame-123"]


def test_a_verdict_is_by_the_criterion():
    with endpoint(lambda prompt: f"Grade of attempt 1: {6 if 'by brevity' in prompt else 0}") as (url, _):
        episodes, means = [Episode("t", (Step("seen", "act", 1.0),))], Means(None, remote(url), {})
        assert BUILT_IN["verdict"](episodes, means, criterion="brevity") == [[6 / 9]]


def test_influence_counts_the_judges_labels():
    episode = Episode("t", tuple(Step(f"seen\nAction 9: {n}", "act", 5.0) for n in range(3)))
    labels = """Action 1 is an error: yes\nAction 1 uses: 0
        Action 2 is an error: no\nAction 2 uses: 0, 1\nAction 2 inherits errors of: none
        Action 3 is an error: yes\nAction 3 uses: 1\nAction 3 inherits errors of: 1"""
    with endpoint(lambda prompt: labels if "Action 3:" in prompt else "?") as (url, requests):
        actual, [unread] = BUILT_IN["influence"](
            [episode, Episode("t", episode.steps[:1])], Means(None, remote(url), {})
        )
    assert [tuple(step.values()) for step in actual] == [(2, 1, 1, 1), (0, 0, 2, 0), (0, 0, 1, 1)]
    assert all(map(math.isnan, unread.values()))
    assert not any(text in requests[0]["messages"][0]["content"] for text in ("\nAction 9", "5.0"))


def test_unreadable_verdicts_are_counted_and_left_out_of_training(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sesame-123")
    changes = {
        "model.name": "tiny",
        "warmup.updates": 0,
        "train.updates": 1,
        "rollout.tasks": 3,
        "eval.tasks": 2,
    }
    with endpoint(lambda prompt: quiz_judge(prompt) if len(requests) > 1 else "Hm.") as (url, requests):
        judge = {"model": "judge", "base_url": url, "key_variable": "JUDGE_KEY", "concurrency": 1}
        train("cpo", changes | {"judge": judge}, out=tmp_path)
    [metrics], episodes = metrics_of(tmp_path), logs.read(tmp_path)
    assert (metrics["unreadable_verdict"], metrics["excluded"]) == (8, 8)
    assert [episode.steps[0].advantage for episode in episodes[:8]] == [None] * 8
    assert all(episode.steps[0].signals["verdict"] == episode.success for episode in episodes[8:])
    assert not any(b"sesame" in data for data in contents(tmp_path).values())


def test_another_local_model_judges_and_is_not_trained(tmp_path):
    changes = {
        "model.name": "tiny",
        "warmup.updates": 0,
        "train.updates": 1,
        "rollout.tasks": 1,
        "eval.tasks": 2,
    }
    train("quiz", changes, out=tmp_path / "judge")
    train("iapo", changes | {"judge.model": str(tmp_path / "judge/model")}, out=tmp_path / "run")
    assert metrics_of(tmp_path / "run")[0]["unreadable_influence"] == 0


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (["base_url=http://127.0.0.1:1/v1"], "needs judge.model"),
        (["model=m", "base_url=127.0.0.1:1"], "should be like"),
        (["model=m", "base_url=http://me:sesame@127.0.0.1:1"], "give secrets by judge.key_variable"),
        (["model=m", "key_variable=sesame"], "an environment variable that is set"),
        (["modle=m"], "did you mean 'judge.model'"),
    ],
)
def test_a_faulty_judge_is_refused_up_front(changes, said, capsys, tmp_path):
    line = refusal(
        capsys, "train", "cpo", "--out", tmp_path, *(f"--set=judge.{change}" for change in changes)
    )
    assert said in line and "sesame" not in line


def test_a_key_that_is_no_header_is_refused_unseen(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sesame\nuser: me")
    with (
        endpoint(lambda prompt: GOOD) as (url, requests),
        pytest.raises(SaltusError, match="the key alone") as error,
    ):
        remote(url, key_variable="JUDGE_KEY").fill([FORM])
    assert "sesame" not in str(error.value) and not requests


def test_an_endpoint_that_is_down_is_given_up():
    with endpoint(lambda prompt: (503, {}, "")) as (url, requests), pytest.raises(SaltusError, match="503"):
        remote(url, retries=1, concurrency=1).fill([FORM] * 50)
    assert len(requests) == 2 * client.OUTAGES
