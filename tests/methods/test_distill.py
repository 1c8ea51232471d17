"""On-policy distillation, as it ships."""

import json
import math
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.endpoints import endpoint
from support.losses import worked
from support.models import (
    END,
    make_engine,
    nudge,
    plain_scores,
    random_calls,
    sample,
    save_random_model,
    twin,
)
from support.runs import contents, metrics_of
from support.shipped import shipped
from support.small_runs import smallest
from transformers import AutoModelForCausalLM

from saltus import SaltusError
from saltus.engine import Engine
from saltus.engine.generation import Request
from saltus.engine.models.tiny import TEMPLATE, tiny_tokenizer
from saltus.engine.settings import ModelSettings
from saltus.export import export
from saltus.objectives import Tokens
from saltus.records import Call, Episode, Step
from saltus.signals import Means
from saltus.train import evaluate, train
from saltus.train.folder import RunFolder
from saltus.train.loop import trainable
from saltus.train.memory_estimate import estimate, other_models
from saltus.train.serving import open_served

MODEL, KEY = "signals.teacher.model", "k7Qw2Zr9Lm4Xv8Tb"


@pytest.fixture(scope="module")
def student():
    return make_engine(tokenizer=tiny_tokenizer([" "]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A teacher with the student's vocabulary."""
    return save_random_model(tmp_path_factory.mktemp("teacher"), num_hidden_layers=2, initializer_range=0.3)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def teacher_for(student, **settings):
    """A function from calls to a row of scores for each, and the means that it uses."""
    means = Means(SimpleNamespace(engine=student), None, {})
    changes = {f"signals.teacher.{key}": value for key, value in settings.items()}
    signal = shipped("distill", changes).signals["teacher"].build(means)

    def score(calls):
        [steps] = signal([Episode("task", tuple(Step("", "", calls=(call,)) for call in calls))], means)
        return steps

    return score, means


def finite(rows):
    return [x for row in rows for x in row if not math.isnan(x)]


def expected(model, calls):
    return pytest.approx(plain_scores(model, calls)[0].tolist(), abs=1e-4)


def free(prompt, reply, **fields):
    return Call(tuple(prompt), tuple(reply), "s" * len(reply), **fields)


# The loss


def test_a_worked_example():
    """The student has -1 everywhere. So A is 0.5, -2, 0 for no score, and -20 at the cap."""
    teacher = torch.tensor([-0.5, -3.0, math.nan, -9999.0])
    objective = shipped("distill").objective.build()
    loss, gradient = worked(objective, [[[0.0] * 4]], signals={"teacher": teacher})
    assert loss == pytest.approx(21.5 / 4) and gradient == pytest.approx([-0.125, 0.5, 0, 5])


def test_mixing_adds_the_weighted_advantage_to_the_estimators():
    objective = shipped("grpo", {"objective.reverse_kl.weight": 0.5}).objective.build()
    _, gradient = worked(objective, [[[0.0, 0.0]]], [2.0], signals={"teacher": torch.tensor([-0.5, -3.0])})
    assert gradient == pytest.approx([-(2 + 0.25) / 2, -(2 - 1) / 2])


def test_the_expected_gradient_is_that_of_the_reverse_kl():
    logits, teacher = torch.tensor([0.3, -1, 2], requires_grad=True), torch.tensor([0.7, 0.2, 0.1]).log()
    logprobs, zeros = logits.log_softmax(0), torch.zeros(3)
    tokens = Tokens(logprobs, logprobs.detach(), zeros, zeros, zeros, zeros, signals={"teacher": teacher})
    [term] = shipped("distill").objective.build().terms
    [estimated] = torch.autograd.grad(term(tokens, logprobs.detach().exp()), logits, retain_graph=True)
    [exact] = torch.autograd.grad(logprobs.exp() @ (logprobs - teacher), logits)
    assert torch.allclose(estimated, exact, atol=1e-6)


# A local teacher


def test_the_teacher_keeps_each_calls_temperature_and_choices(student, folder):
    calls = [replace(call, origins=call.origins.replace("d", "s")) for call in random_calls(0)]
    assert any(call.choices for call in calls) and any(call.temperature != 1 for call in calls)
    score, _ = teacher_for(student, model=str(folder))
    assert finite(score(calls)) == expected(plain(folder), calls)


def test_only_sampled_tokens_are_scored(student, folder):
    score, _ = teacher_for(student, model=str(folder))
    call = Call((7, 8), (9, 10, 11, 12, 13), "cfsds")
    [row] = score([call])
    assert [not math.isnan(x) for x in row] == [False, False, True, False, True]
    assert finite([row]) == expected(plain(folder), [replace(call, origins="cfsfs")])
    assert finite(score([replace(call, origins="ccfff")])) == []
    with pytest.raises(SaltusError, match="demonstrations"):
        score([replace(call, origins="ddddd")])
    with pytest.raises(SaltusError, match="images"):
        score([replace(call, prompt=(7, -3))])


def test_the_teacher_is_renormalised_under_a_grammar(student, folder):
    pytest.importorskip("llguidance")
    [call] = sample(student, [Request((7, 8), 0, 4, grammar="start: /[ab]/")])
    score, _ = teacher_for(student, model=str(folder))
    rows = score([replace(call, reply=(*student.template.encode(letter), END)) for letter in "ab"])
    assert sum(math.exp(row[0]) for row in rows) == pytest.approx(1, abs=1e-5)


def test_an_adapter_teaches_with_its_own_weights(student, folder, tmp_path):
    trained = Engine.load(ModelSettings(name=str(folder)))
    nudge(trained)
    trained.save(tmp_path / "adapter")
    score, _ = teacher_for(student, model=str(tmp_path / "adapter"))
    calls = [free((7, 8), (9, 10))]
    assert finite(score(calls)) == expected(twin(trained, plain(folder), tmp_path / "twin"), calls)
    assert finite(score(calls)) != expected(plain(folder), calls)


def test_another_template_warns_and_its_end_token_stands_for_the_students(student, folder, tmp_path, caplog):
    other, tokenizer = shutil.copytree(folder, tmp_path / "other"), tiny_tokenizer([" "])
    tokenizer.chat_template = TEMPLATE.replace("<|end|>", "<|tool|>")
    tokenizer.save_pretrained(other)
    teacher_for(student, model=str(folder))
    assert "another chat template" not in caplog.text
    score, _ = teacher_for(student, model=str(other))
    assert "another chat template" in caplog.text

    def calls(end):
        choices = (9, end), (9, 10, end)
        return [free((7, end, 8), (9, end)), Call((7,), (9, end), "fs", choices=choices)]

    assert finite(score(calls(END))) == expected(plain(folder), calls(tokenizer.vocab["<|tool|>"]))


def test_replies_past_the_teachers_context_are_counted(student, tmp_path):
    score, means = teacher_for(student, model=str(save_random_model(tmp_path, max_position_embeddings=256)))
    short, long = free((7, 8), (9,)), free([7] * 256, (9,))
    assert [len(finite([row])) for row in score([long, short, long])] == [0, 1, 0]
    assert means.dropped.take() == {"dropped_teacher_replies": 2}
    with pytest.raises(SaltusError, match="257 tokens, and its context 256"):
        score([long])


def test_another_vocabulary_is_refused_before_any_weights_load(student, folder, tmp_path):
    other = save_random_model(tmp_path, words=["zebra"])
    (other / "model.safetensors").unlink()
    with pytest.raises(SaltusError, match=r"another vocabulary.*zebra"):
        trainable("distill", {"model.name": str(folder), MODEL: str(other)})
    with pytest.raises(SaltusError, match="another vocabulary"):
        teacher_for(student, model=str(other))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({MODEL: ""}, "name the teacher"),
        ({"method": "grpo"}, "nothing reads the teacher"),
        ({"credit.method": "grpo"}, "no term uses the credit"),
        ({"objective.clipped.weight": 1}, "would reinforce every reply"),
        ({"signals.teacher.base_url": "http://me:secret@127.0.0.1/v1"}, "give secrets by"),
        ({"signals.teacher.base_url": "http://127.0.0.1/v1", "rollout.temperature": 0.7}, "temperature 1"),
        ({"signals.teacher.base_url": "http://127.0.0.1/v1", "signals.teacher.key_variable": "UNSET"}, "key"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(changes, message):
    with pytest.raises(SaltusError, match=message):
        trainable("distill", {"model.name": "tiny", MODEL: "tiny"} | changes)


def test_memory_is_planned_for_a_local_teacher_alone(folder):
    local = trainable("distill", {"model.name": "tiny", MODEL: str(folder)})
    remote = trainable("distill", {"model.name": "tiny", "signals.teacher.base_url": "http://127.0.0.1/v1"})
    weights = 2 * plain(folder).num_parameters()
    assert other_models(local).weights == pytest.approx(weights, rel=0.01) and other_models(local).per_token
    assert estimate(local).trainer["other models and roles"] > weights
    assert estimate(remote).trainer["other models and roles"] == 0


# A teacher at an endpoint


@contextmanager
def served(folder, server="vllm", tokenizer=None, fault=lambda ids: None):
    """A mock with the answers of vLLM 0.35 or SGLang 1.0. `fault(ids)` may give another answer."""
    model, tokenizer = plain(folder), tokenizer or tiny_tokenizer([" "])

    def reply(body):
        if "tokens" in body:
            text = tokenizer.decode(body["tokens"])
            return 200, {}, json.dumps({"prompt" if server == "vllm" else "text": text})
        if not (ids := body.get("prompt" if server == "vllm" else "input_ids")):
            return 200, {}, json.dumps({"choices": [{"text": ""}]})
        scores = list(zip(plain_scores(model, [free(ids[:1], ids[1:])])[0].tolist(), ids[1:], strict=True))
        if server == "vllm":
            entries = [None, *({token: {"logprob": logprob, "rank": 1}} for logprob, token in scores)]
            answer = {"choices": [{"finish_reason": "length", "prompt_logprobs": entries}]}
        else:
            entries = [(logprob, token, None) for logprob, token in [(None, ids[0]), *scores]]
            answer = {"meta_info": {"input_token_logprobs": entries}}
        return fault(ids) or (200, {}, json.dumps(answer))

    with endpoint(reply, whole=True) as (url, requests):
        yield {"model": "big", "base_url": url, "server": server, "retries": 0}, requests


TURNS = [free((7, 8), (9, END)), Call((7, 8, 9, END, 10), (11, 12, END), "fss"), free((7, 8), (20, END))]


@pytest.mark.parametrize(("server", "path"), [("vllm", "/v1/completions"), ("sglang", "/generate")])
def test_an_endpoint_scores_a_conversation_in_one_request(student, folder, server, path):
    with served(folder, server) as (settings, requests):
        score, _ = teacher_for(student, **settings)
        assert [request["path"] for request in requests] == ["/detokenize", path]
        assert finite(score(TURNS)) == expected(plain(folder), TURNS)
        assert len(requests) == 2 + 2


def test_an_endpoint_refuses_what_it_cannot_score(student, folder):
    with served(folder) as (settings, _):
        score, _ = teacher_for(student, **settings)
        for fields in ({"choices": ((9,), (10,))}, {"grammar": "start: /a/"}, {"temperature": 0.5}):
            with pytest.raises(SaltusError, match="use a local teacher"):
                score([free((7,), (9,), **fields)])
        with pytest.raises(SaltusError, match="check that it is sglang"):
            teacher_for(student, **settings | {"server": "sglang"})
    other = SimpleNamespace(decode=lambda ids: tiny_tokenizer().decode(ids[::-1]))
    with served(folder, tokenizer=other) as (settings, _), pytest.raises(SaltusError, match="vocabulary"):
        teacher_for(student, **settings)


@pytest.mark.parametrize(
    ("answer", "scored"),
    [
        ((400, {}, "This model's maximum context length is 7 tokens"), [2, 0, 2]),
        ((503, {}, "busy"), [0, 0, 2]),
        ((200, {}, "<html>"), [0, 0, 2]),
        ((200, {}, json.dumps({"choices": [{"prompt_logprobs": [None, {8: {"logprob": -1}}]}]})), [0, 0, 2]),
    ],
)
def test_a_failed_request_is_counted_and_a_batch_of_them_stops_the_run(student, folder, answer, scored):
    with served(folder, fault=lambda ids: answer if len(ids) > 7 else None) as (settings, _):
        score, means = teacher_for(student, **settings)
        assert [len(finite([row])) for row in score(TURNS)] == scored
        assert means.dropped.take() == {"dropped_teacher_replies": scored.count(0)}
        with pytest.raises(SaltusError, match="scored none of 1 replies"):
            score(TURNS[1:2])


# Whole runs


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(RunFolder, "write_report", lambda folder: None)
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 16)


@pytest.mark.integration
def test_a_run_teaches_and_only_training_needs_it(quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = smallest("distill") | {MODEL: "teacher"}
    train("quiz", smallest("quiz") | {"seed": 1}, out="teacher")
    train("distill", changes, out="student")
    train("student", {"train.updates": 2}, resume=True)
    assert metrics_of(Path("student"))[-1]["teacher_kl"] != 0

    train("teacher", {"train.updates": 2}, resume=True)
    with pytest.raises(SaltusError, match="the teacher's weights have changed"):
        train("student", {"train.updates": 3}, resume=True)
    shutil.rmtree("teacher/model")
    with pytest.raises(SaltusError, match=r"signals.teacher: the run .* has no adapter or model"):
        train("distill", changes, out="another")

    shutil.rmtree("teacher")
    assert evaluate("student", checkpoint="last").episodes == 2
    export("student", out="exported")
    assert Path("exported/config.json").exists() and open_served("student", {}, None)


@pytest.mark.integration
def test_a_run_survives_an_outage_and_saves_no_key(quick, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    faults, run = [], tmp_path / "run"
    changes = {"method": "distill", "model.name": str(folder), "warmup.updates": 0, "train.updates": 1}
    changes["model.top_layers"] = 1
    changes |= {"rollout": {"tasks": 1, "group_size": 2, "reply_tokens": 4}, "eval": {"tasks": 2, "every": 0}}
    with served(folder, fault=lambda ids: faults[0] if faults and len(ids) > 8 else None) as (teacher, sent):
        changes["signals.teacher"] = teacher | {"key_variable": "TEACHER_KEY"}
        train("house_text", changes, out=run)
        faults.append((503, {}, f"no room for {KEY}"))
        with pytest.raises(SaltusError, match=r"scored none.*no room for <key>"):
            train(run, {"train.updates": 2}, resume=True)
    with served(folder) as (moved, _):
        train(run, {"signals.teacher.base_url": moved["base_url"]}, resume=True)
    assert [row["grad_norm"] > 0 for row in metrics_of(run)] == [True, True]
    assert {request["key"] for request in sent} == {f"Bearer {KEY}"}
    assert not any(KEY.encode() in data for data in contents(run).values())
    monkeypatch.delenv("TEACHER_KEY")
    assert evaluate(run).episodes == 2


@pytest.mark.slow
def test_a_student_needs_fewer_episodes_from_a_teacher_than_from_reward(tmp_path):
    quiz = {"model.name": "tiny", "deterministic": True, "objective.entropy.weight": 0.05}

    def episodes_to_learn(name, changes):
        validated = {"train.updates": 30, "eval": {"every": 2, "validation_tasks": 64, "attempts": 1}}
        train("small_quiz", quiz | changes | validated, out=tmp_path / name)
        rows = map(json.loads, (tmp_path / name / "held_out/validation.jsonl").read_text().splitlines())
        learned = next((row["update"] for row in rows if row["success"] >= 0.9), math.inf)
        updates = [row for row in metrics_of(tmp_path / name) if row["stage"] == "train"]
        return sum(row["episodes"] for row in updates if row["update"] <= learned)

    teacher = tmp_path / "teacher"
    larger = {"model.name": "tiny-128x2", "seed": 100, "train.updates": 60, "eval.every": 10}
    assert train("small_quiz", quiz | larger, out=teacher).after.success >= 0.9
    taught = episodes_to_learn("distill", {"method": "distill", MODEL: str(teacher)})
    assert taught < episodes_to_learn("grpo", {"method": "grpo"})
