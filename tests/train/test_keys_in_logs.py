"""A key in a log's own text reaches no report, and a log that has moved can be named again."""

import json

import pytest
from support.runs import refusal

from saltus import logs
from saltus.cli import main

MARKER = "Zq7xW2mK9pL4vN8rT3"
KEYS = [f"sk-{MARKER}", f"Authorization: Bearer {MARKER}", f"postgres://me:{MARKER}@db/shop"]


@pytest.fixture
def log(tmp_path):
    def chat(i):
        key = KEYS[i % len(KEYS)]
        call = {"id": "a", "function": {"name": "run", "arguments": json.dumps({"text": f"use\n{key}"})}}
        messages = [
            {"role": "user", "content": f"Job {i}, with {key}"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": f"Error: refused {key}"},
            {"role": "assistant", "content": f"I tried {key}"},
        ]
        return {"task_id": f"t{i}", "reward": i % 2, "messages": messages}

    (path := tmp_path / "log.jsonl").write_text("\n".join(json.dumps(chat(i)) for i in range(12)))
    return path


def test_reports_hide_keys_and_a_converted_log_keeps_them(log, tmp_path, capsys):
    page, table, copy = (tmp_path / name for name in ("report.html", "problems.csv", "copy.jsonl"))
    main(["view", str(log), "--out", str(page)])
    main(["diagnose", str(log), "--json", "--out", str(table)])
    for text in (page.read_text(), table.read_text(), "".join(capsys.readouterr())):
        assert MARKER not in text and "[redacted]" in text
    logs.write(copy, logs.read(log))
    assert all(key in copy.read_text() for key in KEYS)


def test_a_run_stores_no_key_and_resumes_on_its_moved_log(log, tmp_path, capsys):
    run = tmp_path / "run"
    train = ["train", "sft", "--out", str(run), "--set=model.name=tiny", "--set=rollout.tasks=3"]
    main([*train, "--data", str(log), "--set=train.updates=1"])
    stored = "".join(path.read_text() for path in [*run.rglob("*.jsonl"), run / "report.html"])
    assert MARKER not in stored and "sk-" not in stored.replace("task-", "") and "[redacted]" in stored

    capsys.readouterr()
    moved, again = log.rename(tmp_path / "moved.jsonl"), [*train, "--resume", "--set=train.updates=2"]
    assert "--data NEW" in refusal(capsys, *again, "--data", str(log))
    main([*again, "--data", str(moved)])
    assert len((run / "metrics.jsonl").read_text().splitlines()) == 2
