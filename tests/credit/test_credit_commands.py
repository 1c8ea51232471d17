import io
import json
import random
import re
import subprocess
import sys
import tracemalloc

import pytest

from saltus.cli import main
from saltus.credit import methods
from saltus.logs import batches, read, spool
from saltus.logs.containers import text


def row(task, action, reward, **more):
    step = {"observation": "hall", "action": action, "reward": reward}
    return {"task_id": task, "steps": [step], "final_observation": "out", **more}


@pytest.fixture
def log(tmp_path):
    rows = [row(1, "n", 1), row(2, "n", 5), row(1, "n", 0), row(1, "n", float("nan")), row(1, "s", 2)]
    rows[0]["mine"] = {"kept": [1]}
    rows[0]["steps"][0]["plan"] = "go north"
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in rows))
    return path


def test_credit_adds_advantages_and_loses_nothing(log, capsys):
    main(["credit", str(log), "--set", "divide_by_std=false"])
    out, err = capsys.readouterr()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in out.splitlines()]
    assert [record["steps"][0].pop("advantage") for record in rows] == [-0.5, 0, -0.5, None, 1]
    assert rows[0] == {"format_version": 1, **json.loads(log.read_text().splitlines()[0])}
    assert (
        "salt: episodes 5, steps 5, groups 2, tied groups 50.0%, merged steps 50.0%, changed steps 50" in err
    )
    assert "left out 1 of 5" in err and "mine, plan" in err


def test_credit_writes_a_file_that_loads(log, tmp_path, capsys):
    main(["credit", str(log), "--method", "dr_grpo", "--out", str(tmp_path / "new/out.jsonl")])
    assert [episode.steps[0].advantage for episode in read(tmp_path / "new")] == [0, 0, -1, None, 1]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("log.jsonl --out log.jsonl", "one of the inputs"),
        (". --out link", "one of the inputs"),
        ("log.jsonl --out .", "not a plain file"),
        ("log.jsonl --set histroy=2", "did you mean 'history'"),
        ("log.jsonl --set method=grpo", "--method"),
        ("unpaid --rewards log.jsonl --out link", "one of the inputs"),
        ("log.jsonl --rewards absent.csv", "no file absent.csv"),
        ("log.jsonl --format tau_bench", "did you mean 'tau-bench'"),
        ("log.jsonl --skip-turns=-1", "whole number from 0"),
        ("log.jsonl --metod grpo", "unknown option --metod"),
        ("absent.jsonl", "no file or folder"),
        ("empty", "no episodes"),
        ("unpaid", "no episode can be credited.*no reward"),
    ],
)
def test_a_mistake_gives_a_message_and_changes_nothing(log, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(log.parent)
    (log.parent / "link").symlink_to(log)
    (log.parent / "empty").touch()
    (log.parent / "unpaid").write_text(json.dumps(row(1, "n", None)))
    before = log.read_bytes()
    with pytest.raises(SystemExit, match="2"):
        main(["credit", *arguments.split()])
    assert re.match(f"saltus: .*{message}", capsys.readouterr().err.splitlines()[-1])
    assert log.read_bytes() == before


def test_standard_input_is_read_but_not_written_over(log, monkeypatch, capsys):
    main(["credit", str(log)])
    from_file = capsys.readouterr().out
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(log.read_bytes())))
    main(["credit", "-"])
    assert capsys.readouterr().out == from_file
    with log.open() as file, pytest.raises(SystemExit, match="2"):
        monkeypatch.setattr(sys, "stdin", file)
        main(["credit", "-", "--out", str(log)])
    assert "one of the inputs" in capsys.readouterr().err


def chat(task, said, **more):
    return {
        "task_id": task,
        "messages": [{"role": "user", "content": "go"}, {"role": "assistant", "content": said}],
        **more,
    }


def test_another_format_is_credited_and_described(tmp_path, capsys):
    records = [
        chat(1, "a", won=True),
        chat(2, "a", won=True),
        chat(1, "b", won=False),
        chat(2, "b", won=True),
    ]
    (log := tmp_path / "log.json").write_text(json.dumps(records))
    main(["credit", str(log), "--method", "dr_grpo", "--out", str(tmp_path / "out.jsonl")])
    assert [episode.steps[0].advantage for episode in read(tmp_path / "out.jsonl")] == [0.5, 0, -0.5, 0]
    assert capsys.readouterr().err.splitlines()[:3] == [
        "format messages (1 file): messages from messages; task from task_id; reward from won",
        "tasks 2, episodes 4 (2 a group), steps 4 (1 an episode)",
        "mean reward 0.750; groups whose rewards differ: 1 of 2",
    ]


@pytest.mark.pitfall(52)
def test_a_log_without_outcomes_is_told_how_to_supply_them(tmp_path, capsys):
    (log := tmp_path / "log.json").write_text(json.dumps([chat(1, "a"), chat(1, "b")]))
    with pytest.raises(SystemExit, match="2"):
        main(["credit", str(log)])
    assert re.search("no reward.*--reward-field.*--rewards", capsys.readouterr().err)


def test_keys_reach_the_estimator(tmp_path, capsys):
    rows = [row(1, "n", reward) for reward in (0, 1)]
    for i, record in enumerate(rows):
        record["steps"][0]["state"] = str(i)
    (log := tmp_path / "log.json").write_text(json.dumps(rows))
    for arguments, share in (([], "0.0%"), (["--set", "keys=observation"], "100.0%")):
        main(["credit", str(log), *arguments])
        assert f"merged steps {share}" in capsys.readouterr().err


def walks(path, tasks, text=""):
    rng, rows = random.Random(0), []
    for task in list(range(tasks)) * 4:
        steps = [
            {"observation": rng.choice("abc") + text, "action": rng.choice("ns"), "reward": rng.randrange(3)}
            for _ in range(rng.randrange(1, 6))
        ]
        for step in steps:
            step["calls"] = [{"prompt": [1], "reply": [2, 3], "origins": "ss"}]
        rows.append({"task_id": task, "steps": steps, "final_observation": "end", "success": len(steps) > 2})
    rows[-1]["steps"][0]["reward"] = None
    path.write_text(json.dumps(rows))
    return str(path)


NEEDS = {"g_ra": ["--set", "threshold=1"], "bellman": ["--set", "memory=0.5"]}
NEEDS["concal"] = ["--set", "scale=1", "--set", "horizon=5"]  # By definition, their defaults are the batch's.


@pytest.mark.parametrize("method", [m.name for m in methods() if not m.signals and m.name != "lava"])
def test_batches_change_no_result(tmp_path, monkeypatch, capsys, method):
    def run():
        main(["credit", log, "--method", method, *NEEDS.get(method, [])])
        out, err = capsys.readouterr()
        summary = next(line for line in err.splitlines() if line.startswith(method))
        return [step["advantage"] for line in out.splitlines() for step in json.loads(line)["steps"]], summary

    log = walks(tmp_path / "log.json", 6)
    whole, summary = run()
    monkeypatch.setattr(batches, "BATCH_STEPS", 1)
    left_out = int(method != "uniform")  # The one without a reward.
    assert run() == (pytest.approx(whole, abs=1e-9), f"{summary}, batches 6, episodes left out {left_out}")
    assert any(whole)


def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    log = walks(tmp_path / "log.json", 100, "x" * 10_000)
    for module, name in ((batches, "BATCH_BYTES"), (spool, "_IN_MEMORY"), (text, "PIECE")):
        monkeypatch.setattr(module, name, 2**16)
    tracemalloc.start()
    try:
        main(["credit", log, "--out", str(tmp_path / "out.jsonl")])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "log.json").stat().st_size / 4


def test_the_readers_import_nothing_heavy():
    def loaded(modules, heavy):
        code = f"import sys, {modules}; print(sorted({heavy} & set(sys.modules)))"
        return subprocess.check_output([sys.executable, "-c", code], text=True)

    assert loaded("saltus.logs.reading", {"torch", "pyarrow", "scipy"}) == "[]\n"
    commands = "saltus.cli.credit, saltus.cli.view, saltus.cli.diagnose"
    assert loaded(commands, {"numpy", "pydantic", "rich", "saltus.logs.reading"}) == "[]\n"


def test_methods(capsys):
    main(["methods", "--json"])
    listed = {method["name"]: method for method in json.loads(capsys.readouterr().out)}
    assert (listed["salt"]["source"], listed["salt"]["settings"]["history"]) == ("description", 3)
    main(["methods"])
    assert listed.keys() <= set(capsys.readouterr().out.split())
