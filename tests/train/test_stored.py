"""Training from logs and files of preferences, as people bring them."""

import csv
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.games import calls_of, engine_for, trl_template
from support.runs import metrics_of, refusal

from saltus import Episode, SaltusError, Step, logs
from saltus.cli import main
from saltus.engine import Engine
from saltus.envs.desk import TOOL
from saltus.envs.log import Log
from saltus.logs.training import read_stored
from saltus.rollout import Arena, RolloutSettings
from saltus.rollout.rendering import rendered
from saltus.train import evaluate, train
from saltus.train.display import Display
from saltus.train.evaluation import open_arena
from saltus.train.folder import RunFolder
from saltus.train.likelihood import score_log
from saltus.train.log_splits import as_tested

pytestmark = pytest.mark.integration

QUICK = {"model.name": "tiny", "train.updates": 1, "rollout.tasks": 3, "rollout.reply_tokens": 4}


def say(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def dialogue(number, things=("cup",), **more):
    calls = [
        {"id": thing, "type": "function", "function": {"name": "order", "arguments": {"thing": thing}}}
        for thing in things
    ]
    messages = [
        {"role": "system", "content": "Help."},
        *say(f"Order {number}."),
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": thing, "content": f"One {thing}."} for thing in things),
        {"role": "assistant", "content": "Done."},
    ]
    return {"messages": messages, "task_id": str(number), **more}


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = ([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)
            csv.writer(file).writerows([rows[0], *cells])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


LOGS = {
    "paid": [dialogue(n, [thing], reward=thing == "cup") for n in range(4) for thing in ("cup", "hat")],
    "unpaid_groups": [dialogue(n, [thing]) for n in range(4) for thing in ("cup", "hat")],
    "unpaid": [dialogue(n) for n in range(4)],
    "single": [dialogue(n, reward=n % 2) for n in range(4)],
    "preferences": [{"prompt": f"Say {n}.", "chosen": "Yes.", "rejected": "No."} for n in range(4)],
}


def command(recipe, log, folder, **changes):
    file = write(folder / "log.jsonl", LOGS[log])
    sets = (f"--set={key}={value}" for key, value in (QUICK | changes).items())
    return ["train", recipe, "--data", str(file), "--out", str(folder / "run"), *sets]


@pytest.fixture(scope="module")
def arena():
    return Arena(engine_for(trl_template("qwen2_5"), max_position_embeddings=4096), None)


def assert_as_the_template_has_it(arena, episode, messages, tools=None):
    tokenizer, call = arena.engine.template.tokenizer, calls_of(episode)[-1]
    text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False).removesuffix("\n")
    assert tokenizer.decode(call.prompt + call.reply) == text
    assert list(call.prompt + call.reply) == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("things", [["cup"], ["cup", "hat"]])
@pytest.mark.parametrize("schemas", [{"tools": [TOOL]}, {}])
def test_tool_calls_get_the_ids_of_the_chat_template(arena, tmp_path, caplog, things, schemas):
    row = dialogue(1, things, **schemas)
    [episode] = rendered(arena, read_stored(write(tmp_path / "log.jsonl", [row]), None))
    assert ("made up from the calls" in caplog.text) == (not schemas)
    assert_as_the_template_has_it(
        arena, episode, row["messages"], [*schemas.get("tools", episode.steps[0].tools)]
    )


FORMS = {
    "text": ("one", ["two", "three"]),
    "messages": (say("one"), [say("", "two")[1:], say("", "three")[1:]]),
    "repeated prompt": ("one", [say("one", "two"), say("one", "three")]),
    "implicit": (None, [say("one", "two"), say("one", "three")]),
    "transcript as prompt": ("\n\nHuman: one\n\nAssistant:", [" two", " three"]),
    "long": (say("a", "b", "one"), [say("", "two")[1:], say("", "three")[1:]]),
    "long implicit": (None, [say("a", "b", "one", "two"), say("a", "b", "one", "three")]),
    "long transcript": (
        None,
        [f"\n\nHuman: a\n\nAssistant: b\n\nHuman: one\n\nAssistant: {reply}" for reply in ("two", "three")],
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_preference_trains_only_the_replies(arena, tmp_path, form, suffix):
    prompt, (chosen, rejected) = FORMS[form]
    row = ({"prompt": prompt} if prompt else {}) | {"chosen": chosen, "rejected": rejected}
    sides = rendered(arena, read_stored(write(tmp_path / f"pairs.{suffix}", [row]), None))
    assert [(e.reward, len(calls_of(e))) for e in sides] == [(1, 1), (0, 1)]
    for episode, reply in zip(sides, ("two", "three"), strict=True):
        assert_as_the_template_has_it(arena, episode, say(*["a", "b"] * ("long" in form), "one", reply))


def call(name, id):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": {"thing": id}}}


def answer(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


SYSTEM = {"role": "system", "content": "Help."}
CALLS = {"role": "assistant", "content": "", "tool_calls": [call("order", "cup"), call("order", "hat")]}
RESULTS = [answer("cup", "One\ncup."), answer("hat", "")]
GO, OK = say("Go.", "Fine.")
CONVERSATIONS = {
    "results of many lines or none": [GO, CALLS, *RESULTS, OK],
    "the user after the results": [GO, CALLS, *RESULTS, *say("Stop.", "Fine.")],
    "the user in place of the results": [GO, CALLS, *say("Stop.", "Fine.")],
    "a later system message": [GO, CALLS, *RESULTS, SYSTEM, OK],
    "a masked reply": [GO, OK | {"loss": False}, *say("No.", "Sorry.")],
    "masked calls": [GO, CALLS | {"weight": 0}, *RESULTS, OK],
    "a greeting": [OK, *say("Go.", "Gone.")],
    "only a system prompt": [SYSTEM, OK],
    "two replies in a row": [GO, OK, say("", "Gone.")[1]],
    "an empty reply": [*say("Go.", ""), *say("Well?", "Gone.")],
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_the_model_reads_the_messages_of_the_file(arena, tmp_path, name):
    messages = CONVERSATIONS[name]
    row = {"messages": messages, "tools": [TOOL]}
    [episode] = rendered(arena, read_stored(write(tmp_path / "log.jsonl", [row]), None))
    assert_as_the_template_has_it(arena, episode, messages, [TOOL])
    is_context = name.startswith(("a masked", "masked", "a greeting", "an empty"))
    assert len(calls_of(episode)) == sum(message["role"] == "assistant" for message in messages) - is_context
    logs.write(tmp_path / "converted.jsonl", logs.read(tmp_path / "log.jsonl"))
    assert calls_of(*rendered(arena, read_stored(tmp_path / "converted.jsonl", None))) == calls_of(episode)


def test_code_is_not_taught_as_a_tool_call(arena, tmp_path):
    messages = say("Go.", "print(1)", "Again.", "print(2)")
    episodes = read_stored(write(tmp_path / "log.jsonl", [{"messages": messages}]), None)
    assert_as_the_template_has_it(arena, rendered(arena, episodes)[0], messages)


def taught(run):
    return {step.action for e in logs.read(run) for step in e.steps if step.calls[0].scored}


def test_plain_imitation_leaves_out_what_failed(tmp_path):
    rows = [
        {"prompt": f"Say {n}.", "completion": reply, "label": reply == "Yes."}
        for n in range(6)
        for reply in ("Yes.", "No.")
    ]
    file = write(tmp_path / "log.jsonl", rows)
    on_log = QUICK | {"env.name": "log", "env.file": file, "warmup": None, "rollout.tasks": 12}
    beside = QUICK | {"warmup.teacher": file, "warmup.updates": 1, "warmup.episodes": 12, "train.updates": 0}
    for name, recipe, changes, replies in (
        ("plain", "sft", on_log, {"Yes."}),
        ("all", "sft", on_log | {"source.failures": True}, {"Yes.", "No."}),
        ("warm-up", "quiz", beside | {"eval.tasks": 1}, {"Yes."}),
        ("whole warm-up", "quiz", beside | {"eval.tasks": 1, "warmup.failures": True}, {"Yes.", "No."}),
    ):
        train(recipe, changes, out=tmp_path / name)
        assert taught(tmp_path / name) == replies


def test_a_second_file_may_not_say_what_the_log_holds_out(tmp_path, capsys):
    other = write(tmp_path / "other.jsonl", [dialogue(n, task_id=f"other {n}") for n in range(4)])
    assert "which is held out" in refusal(
        capsys, *command("sft", "unpaid", tmp_path, **{"source.file": other})
    )


def test_a_run_keeps_the_tasks_that_it_held_out_by_line(tmp_path):
    file = write(tmp_path / "log.jsonl", [{"messages": say(f"Say {n % 20}.", f"{n}")} for n in range(40)])
    changes = QUICK | {"env.name": "log", "env.file": file, "warmup": None, "eval.every": 0}
    train("sft", changes, out=(run := tmp_path / "run"))
    arena, tasks = open_arena(run, {}, None, Display(False))[1:3]
    assert as_tested(RunFolder(run), tasks, arena) is tasks
    (listed := run / "held_out/tasks.json").write_text(json.dumps({"test": [f"{file}#3"], "validation": []}))
    splits = as_tested(RunFolder(run), tasks, arena).splits
    lines = {split: {i for task in splits[split] for i in task.data["members"]} for split in splits}
    assert lines == {"test": {2}, "validation": set(), "train": set(range(40)) - {2, 22}}
    listed.write_text(json.dumps({"test": ["elsewhere/log.jsonl#3"], "validation": []}))
    with pytest.raises(SaltusError, match="no longer has"):
        as_tested(RunFolder(run), tasks, arena)


def test_odd_rows_of_preferences(tmp_path, caplog):
    rows = [{"prompt": "?", "chosen": '[{"a": 1}]', "rejected": reply} for reply in ("[]", '[{"a": 1}]')]
    assert [e.steps[0].action for e in read_stored(write(tmp_path / "a.jsonl", rows), None)] == [
        '[{"a": 1}]',
        "[]",
    ]
    assert "1 rows whose chosen and rejected are alike" in caplog.text
    with pytest.raises(SaltusError, match=r"line 3: .* needs both"):
        read_stored(write(tmp_path / "b.jsonl", [*rows, {"prompt": "?", "chosen": "a"}]), None)


def test_a_runs_own_episodes_train_another_model(tmp_path):
    evaluate("quiz", {"model.name": "tiny", "eval.tasks": 4}, split="train", out=tmp_path / "own.jsonl")
    train(
        "sft",
        QUICK
        | {"env.name": "log", "env.file": tmp_path / "own.jsonl", "warmup": None, "source.failures": True},
        out=tmp_path / "run",
    )
    trained = calls_of(*logs.read(tmp_path / "run/episodes/update-000001.jsonl"))
    assert trained and all(set(call.origins) == {"d"} for call in trained)


def test_a_warm_up_does_not_imitate_rejected_replies(tmp_path, capsys):
    file = write(tmp_path / "pairs.jsonl", [{"prompt": "Hello.", "chosen": "Hi.", "rejected": "Go away."}])
    arguments = ("train", "quiz", "--set", f"warmup.teacher={file}", "--out", tmp_path / "run")
    assert "would imitate the rejected replies" in refusal(capsys, *arguments)


def test_an_opponents_moves_are_not_imitated(arena):
    [episode] = rendered(arena, [Episode("t", (Step("one", "two", actor="opponent"), Step("two", "one")))])
    assert [bool(call.scored) for call in calls_of(episode)] == [False, True]


@pytest.mark.parametrize(
    ("recipe", "log"),
    [
        *((name, "paid") for name in ("rft", "drift", "weighted_sft", "dpo", "dmpo")),
        *((name, "unpaid") for name in ("sft", "diatool_dpo", "single_turn_grpo")),
        *((name, "preferences") for name in ("rft", "roserag", "single_turn_grpo")),
    ],
)
def test_a_log_trains(tmp_path, recipe, log):
    main(command(recipe, log, tmp_path))
    [row] = metrics_of(tmp_path / "run")
    assert row["scored_tokens"] and (row["grad_norm"] or recipe == "single_turn_grpo")


def test_a_run_on_preferences_learns_and_can_be_tested_and_viewed(tmp_path):
    main(command("dpo", "preferences", tmp_path, **{"train.updates": 4, "train.learning_rate": 0.01}))
    after = json.loads((tmp_path / "run/summary.json").read_text())["after"]
    again = evaluate(tmp_path / "run")
    assert again.success == after["success"] == 1 and again.signals == pytest.approx(after["signals"])
    main(["view", str(tmp_path / "run"), "--out", str(tmp_path / "page.html")])
    assert (tmp_path / "page.html").stat().st_size and (tmp_path / "run/report.html").exists()


def test_a_side_that_does_not_fit_cannot_win_the_test(arena, tmp_path, caplog):
    log = Log(write(tmp_path / "log.jsonl", [row | {"chosen": "one " * 200} for row in LOGS["preferences"]]))
    narrow = replace(arena, settings=RolloutSettings(context_tokens=200))
    assert [e.success for e in score_log(narrow, log, log.tasks("test"))] == [False]
    assert "1 held-out steps do not fit" in caplog.text


def test_a_file_beside_an_environment_says_what_it_leaves_out(tmp_path, caplog):
    episode = Episode("t", (Step("Where?", "search cup"), Step("x " * 99, "answer hall")))
    logs.write(tmp_path / "log.jsonl", [episode] * 3)
    limits = {"rollout.tasks": 1, "rollout.group_size": 2, "rollout.context_tokens": 80, "eval.tasks": 2}
    changes = QUICK | limits | {"source.file": tmp_path / "log.jsonl", "warmup": None}
    assert train("sft", changes, out=tmp_path / "run").environment == "quiz"
    [row] = metrics_of(tmp_path / "run")
    assert (row["dropped_episodes"], row["dropped_steps"]) == (1, 2)
    assert "rollout.group_size" in caplog.text and "do not fit in the context" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "log", "changes", "words"),
    [
        ("rft", "unpaid", {}, "known to have succeeded"),
        ("drift", "unpaid", {}, "drift needs rewards"),
        ("dpo", "unpaid_groups", {}, "best_and_worst needs rewards"),
        ("dmpo", "single", {}, "has one of each"),
        ("sft", "preferences", {}, "imitate the rejected replies"),
        ("ppo", "paid", {}, "a log cannot be played"),
        ("sft", "paid", {"env.options.task_feld": "x"}, "task_field"),
        ("dpo", "preferences", {"env.options.task_field": "x"}, "take no options"),
        ("sft", "paid", {"eval.attempts": 2}, "eval.attempts = 1"),
    ],
)
def test_a_log_that_cannot_serve_is_refused_early(tmp_path, capsys, monkeypatch, recipe, log, changes, words):
    monkeypatch.setattr(Engine, "load", None)
    assert words in refusal(capsys, *command(recipe, log, tmp_path, **changes))
