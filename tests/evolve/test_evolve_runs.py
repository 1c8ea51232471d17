"""What every method shares: the budget, the cache, resuming, and the run folder."""

import errno
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.runs import ENVIRONMENT, contents, metrics_of, refusal
from support.scripted import Mutator, Noisy, actor, fields, models, proposals_of, run

from saltus import SaltusError, Task
from saltus.cli import main
from saltus.evolve import Method, Proposal
from saltus.evolve.ledger import Budget, Ledger
from saltus.train import evaluate

pytestmark = pytest.mark.integration

REPLAY = {
    "evolve": {"method": "prompt_replay", "episodes": 2, "rewrites": 1},
    "budget.rounds": 6,
    "eval.tasks": 5,
}


def searched(acts, writes):
    return [request for request in [*acts, *writes] if "Task test-" not in json.dumps(request)]


def test_a_budget_in_calls_is_spent_to_the_last_call_and_no_further(tmp_path):
    with models() as (changes, acts, writes):
        result = run(tmp_path / "run", changes | REPLAY, budget__calls=61)
    assert (
        len(searched(acts, writes)) == 61 == result.spent["actor"]["calls"] + result.spent["writer"]["calls"]
    )
    assert result.stopped == "budget.calls = 61 is spent" and result.after.episodes == 5


def test_a_budget_in_tokens_is_never_passed(tmp_path):
    def costly(request):
        message, usage = {"content": actor(request)}, {"prompt_tokens": 100, "completion_tokens": 200}
        return 200, {}, json.dumps({"choices": [{"message": message}], "usage": usage})

    with models(costly) as (changes, acts, _):
        result = run(tmp_path / "run", changes | REPLAY, budget__tokens=9000)
    assert result.spent["actor"]["tokens"] == 300 * len(searched(acts, []))
    assert 8000 < result.spent["actor"]["tokens"] + result.spent["writer"]["tokens"] <= 9000


def test_a_run_that_stops_again_and_again_pays_once_and_ends_the_same(tmp_path):
    with models() as (changes, whole_acts, whole_writes):
        whole = run(tmp_path / "whole", changes | REPLAY)
    with models() as (changes, acts, writes):
        for calls in (3, 20, 50, 70, None):
            parted = run(tmp_path / "parted", changes | REPLAY, resume=True, budget__calls=calls)
            with (tmp_path / "parted/replies.jsonl").open("a") as file:
                file.write('{"key": "cut sho')
    assert len(searched(acts, writes)) == len(searched(whole_acts, whole_writes)) > 70
    assert proposals_of(tmp_path / "parted") == proposals_of(tmp_path / "whole")
    assert (parted.after, parted.rounds) == (whole.after, 6)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_after_a_signal_only_the_request_under_way_is_made_again(number, tmp_path):
    folder, mutator, waiting, free = tmp_path / "run", Mutator(), threading.Event(), threading.Event()

    def write(request):
        if len(writes) == 12 and not waiting.is_set():
            waiting.set()
            free.wait(60)
        return mutator(request)

    with models(write=write) as (changes, acts, writes):
        run(folder, changes | REPLAY | {"writer.concurrency": 1}, budget__rounds=1)
        command = [sys.executable, "-m", "saltus", "evolve", folder, "--resume", "--set", "budget.rounds=4"]
        with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE) as child:
            assert waiting.wait(120)
            child.send_signal(number)
            said = child.communicate()[1]
        free.set()
        main(["evolve", str(folder), "--resume"])
    assert (b"--resume" in said and child.returncode == 130) or number == signal.SIGKILL
    spent = json.loads((folder / "summary.json").read_text())["spent"]
    assert len(writes) == spent["writer"]["calls"] + 1 and len(metrics_of(folder)) == 4
    assert len(searched(acts, [])) == spent["actor"]["calls"]


def test_test_tasks_decide_nothing_and_the_writer_reads_only_training_tasks(tmp_path):
    def contrary(request):
        return "skill 0" if "Task test-" in json.dumps(request) else actor(request)

    for name, act in {"plain": actor, "contrary": contrary}.items():
        with models(act) as (changes, _, writes):
            run(tmp_path / name, changes | REPLAY)
    assert proposals_of(tmp_path / "plain") == proposals_of(tmp_path / "contrary")
    assert set(re.findall(r"Task (\w+)-", json.dumps(writes))) == {"train"}


def test_invalid_proposals_are_counted_and_dropped(tmp_path, caplog):
    replies = iter(
        ["Sure!", '{"instruction": " "}', '{"other": 1}', (400, {}, "too long"), (400, {}, "too long")]
    )

    def write(request):
        if "response_format" in request and fields(request) != {"instruction"}:
            return Mutator()(request)
        return next(replies, '<think>{x}</think>Here:\n```json\n{"instruction": "alpha beta"}\n```')

    with models(write=write) as (changes, _, _):
        result = run(tmp_path / "run", changes | REPLAY, budget__rounds=5)
    assert result.proposals == {"kept": 1, "rejected": 0, "duplicate": 0, "invalid": 4}
    assert caplog.text.count("dropping an invalid reply") == 1


def test_a_server_that_refuses_schemas_is_asked_in_words(tmp_path):
    def write(request):
        if "response_format" in request:
            return 400, {}, "unknown field"
        return '{"note": "Fine.", "instruction": "alpha"}'

    with models(write=write) as (changes, _, writes):
        result = run(tmp_path / "run", changes | REPLAY, evolve__feedback="episode", budget__rounds=2)
    assert result.proposals["invalid"] == 0 and sum("response_format" in request for request in writes) <= 2


def test_the_result_is_a_recipe_and_the_report_shows_text_as_text(tmp_path):
    text = 'alpha <script>alert(1)</script> """ see main.py:main'

    def write(request):
        return json.dumps({"note": "<b>Why</b>", "instruction": text})

    with models(write=write) as (changes, acts, _):
        result = run(folder := tmp_path / "run", changes | REPLAY, evolve__feedback="episode", eval__tasks=60)
        assert evaluate(folder) == evaluate(result.result) == result.after != result.before
    assert acts[-1]["messages"][0] == {"role": "system", "content": text}
    page = (folder / "report.html").read_text()
    assert "<del>- Go.</del>" in page and "<ins>+ alpha &lt;script&gt;" in page and "&lt;b&gt;Why" in page
    assert f"score {proposals_of(folder)[0]['score']:.3f}" in page and "<script" not in page
    main(["view", str(folder), "--out", str(tmp_path / "episodes.html")])
    assert "Task train-" in (tmp_path / "episodes.html").read_text()


def test_keys_reach_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "sk-very-secret")
    with models() as (changes, acts, writes):
        run(tmp_path / "run", changes | REPLAY, endpoint__key_variable="KEY", writer__key_variable="KEY")
    assert {request["key"] for request in [*acts, *writes]} == {"Bearer sk-very-secret"}
    assert not any(b"very-secret" in data for data in contents(tmp_path / "run").values())


def test_an_outage_stops_the_run_and_loses_nothing(tmp_path):
    down = models(write=lambda request: (503, {}, "down"))
    with down as (changes, first, _), pytest.raises(SaltusError, match=r"writer cannot be reached.*503"):
        run(tmp_path / "run", changes | REPLAY)
    with models() as (changes, second, _):
        result = run(tmp_path / "run", changes | REPLAY, resume=True)
    assert len(searched(first, second)) == result.spent["actor"]["calls"] and not result.proposals["invalid"]


def test_a_run_that_got_no_reply_leaves_its_folder_free(tmp_path):
    with (
        models(lambda request: (401, {}, "who?")) as (changes, _, _),
        pytest.raises(SaltusError, match="401"),
    ):
        run(tmp_path / "run", changes | REPLAY)
    with models() as (changes, _, _):
        assert run(tmp_path / "run", changes | REPLAY, budget__rounds=1).rounds == 1


class Listed(Method):
    def __init__(self, lab, texts: list[str]):
        super().__init__(lab)
        self.texts = texts

    def propose(self):
        yield [Proposal(text) for text in self.texts]


class Dodged(Noisy):
    def step(self, action):
        if action == "skill 0" and self.luck > 0.1:
            raise RuntimeError
        return super().step(action)


def test_a_users_method_runs_and_gains_nothing_by_breaking_episodes(tmp_path):
    method = {"evolve": {"method": Listed, "texts": ["um", "alpha beta", "alpha beta gamma"]}}
    with models() as (changes, _, _):
        result = run(tmp_path / "run", changes | method, env__name=Dodged, agent__instruction="alpha")
    verdicts = [(row["text"], row["kept"]) for row in proposals_of(tmp_path / "run")]
    assert verdicts == [("alpha beta gamma", True), ("alpha beta", False), ("um", False)]
    assert proposals_of(tmp_path / "run")[2]["score"] < 0.3 and result.stopped == "the method ended"


class Leaky(Noisy):
    def tasks(self, split):
        return [Task("a" if split == "train" else "b")]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("evolve lake", "has no evolve.method"),
        ("train polca", "run it with saltus evolve"),
        ("evolve polca --set evolve.method=polka", "did you mean 'polca'"),
        ("evolve polca --set evolve.epsilom=1", "did you mean 'evolve.epsilon'"),
        ("evolve polca --set writer.base_url=http://127.0.0.1:1/v1", "needs writer.model"),
        ("evolve polca --set budget.calls=0", "budget.calls"),
        ("evolve polca --set agent.instruction=3", "agent.instruction"),
        ("evolve inspo --set evolve.method=polca", "leave out [source]"),
        ("evolve polca --set model.name=tiny --set evolve.method=ann", 'agent.name = "teams"'),
        (
            "evolve ann --set model.name=tiny --set evolve.method=ann --set agent.file=no.toml",
            "no file of teams",
        ),
        (f"evolve polca --set env.name={__name__}:Leaky", "in both validation and test"),
    ],
)
def test_mistakes_are_named(arguments, said, capsys, tmp_path):
    assert said in refusal(capsys, *arguments.split(), "--out", tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(("status", "good"), [(400, 20), (503, 2)])
def test_a_run_goes_on_whole_once_the_endpoint_does(status, good, tmp_path):
    with models(lambda request: actor(request) if len(acts) <= good else (status, {}, "no")) as (
        changes,
        acts,
        _,
    ):
        changes |= REPLAY | {"endpoint.concurrency": 1}
        with pytest.raises(SaltusError, match=str(status)):
            run(tmp_path / "run", changes)
    with models() as (changes, _, _):
        result = run(tmp_path / "run", changes | REPLAY, resume=True)
    assert (result.before.episodes, result.rounds) == (5, 6)


def test_a_candidate_that_the_endpoint_refuses_is_only_rejected(tmp_path):
    method = {"evolve": {"method": OneByOne, "texts": ["rude", "alpha"]}}
    with models(lambda r: (400, {}, "filtered") if "rude" in json.dumps(r) else actor(r)) as (changes, _, _):
        run(tmp_path / "run", changes | method)
    assert [(row["score"] is None, row["kept"]) for row in proposals_of(tmp_path / "run")] == [
        (True, False),
        (False, True),
    ]


class OneByOne(Listed):
    def propose(self):
        yield from ([Proposal(text)] for text in self.texts)


def test_the_budget_heeds_an_endpoints_own_limit_and_odd_text_harms_nothing(tmp_path):
    def wordy(request):
        reply = {"choices": [{"message": {"content": "x \ud83d"}}], "usage": {"completion_tokens": 8000}}
        return 200, {}, json.dumps(reply)

    with models(wordy) as (changes, _, writes):
        changes |= REPLAY | {"endpoint.options.max_completion_tokens": 8000}
        result = run(tmp_path / "run", changes, budget__tokens=23_000)
    assert result.spent["actor"]["calls"] == 2 and "x ?" in json.dumps(writes)


def test_a_candidate_that_does_not_fit_in_the_context_is_only_rejected(tmp_path, caplog):
    method = {"evolve": {"method": OneByOne, "texts": ["Go. " * 200]}, "model.name": "tiny"}
    sizes = {"rollout.context_tokens": 100, "rollout.reply_tokens": 2, "eval.tasks": 2}
    result = run(tmp_path / "run", method | sizes, eval__validation_tasks=2)
    assert result.proposals["rejected"] == 1 and "no first prompt leaves room" in caplog.text


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"format": 2}', "newer Saltus"),
        ("[]", "line 1, is damaged"),
        ('{"format": 1, "key": "k", "account": "actor", "refused": "no"}', "line 1, is damaged"),
    ],
)
def test_replies_that_cannot_be_read_are_refused(line, said, tmp_path):
    (path := tmp_path / "replies.jsonl").write_text(line + "\n")
    with pytest.raises(SaltusError, match=said):
        Ledger(path, Budget())


def test_a_full_disk_stops_the_run_and_what_was_paid_for_stays(tmp_path, monkeypatch):
    plain_open, lines = Path.open, []

    @contextmanager
    def half_written(file):
        with file:
            yield file
            file.truncate(file.seek(0, 2) - 9)
        raise OSError(errno.ENOSPC, "No space left on device")

    def failing_once(path, mode="r", *arguments, **options):
        file = plain_open(path, mode, *arguments, **options)
        lines.extend([path] if mode == "ab" else [])
        return half_written(file) if mode == "ab" and len(lines) == 3 else file

    with models() as (changes, _, _):
        with (
            monkeypatch.context() as patch,
            pytest.raises(SaltusError, match=r"replies\.jsonl: No space left"),
        ):
            patch.setattr(Path, "open", failing_once)
            run(tmp_path / "run", changes | REPLAY)
        result = run(tmp_path / "run", changes | REPLAY, resume=True, budget__rounds=1)
    entries = map(json.loads, (tmp_path / "run/replies.jsonl").read_text().splitlines())
    assert {entry["format"] for entry in entries} == {1} and result.before.episodes == 5
