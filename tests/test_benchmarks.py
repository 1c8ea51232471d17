"""The benchmarks still run, and compare like with like. Their timings are not judged here."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.models import save_random_model

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def output_of(script, *arguments):
    return subprocess.check_output([sys.executable, BENCHMARKS / script, *arguments], text=True).splitlines()


def last_line(script, *arguments):
    return json.loads(output_of(script, *arguments)[-1])


@pytest.mark.integration
def test_the_gpu_benchmark_stops_a_part_that_overruns_and_goes_on():
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--small", "--seconds=0.2", "kernels", "saltus"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and result.stderr.count("it was stopped after 0 s") == 2


@pytest.mark.slow
def test_the_gpu_benchmark_at_a_size_for_a_cpu():
    table = subprocess.check_output([sys.executable, BENCHMARKS / "gpu_check.py", "--small"], text=True)
    rows = dict(line.strip("| ").split(" | ") for line in table.splitlines()[2:])
    for name in ("Attention kernels", "LoRA gradients against float32 rows"):
        assert 0 < float(rows[f"{name}: worst relative error"]) < 1e-4
    assert rows["Saltus's speed-up over transformers: whole update"].endswith("x")


@pytest.mark.slow
@pytest.mark.xdist_group("longest")  # Groups start first, so no worker idles at the end.
def test_the_gradient_equals_trls():
    result = last_line("against_trl.py", "--json", "--micro-batch=4", "frozen_trunk")["frozen_trunk"]
    assert result["trl"]["gradient_error"] < 1e-4 and {"speedup", "memory_ratio"} <= result.keys()


@pytest.mark.slow
def test_the_credit_benchmarks():
    assert last_line("credit_speed.py", "--steps", "1600", "--json")["bellman"]["growth"] > 0
    quality = last_line("credit_quality.py", "--only", "aliased", "--groups", "20", "--json")["aliased"]
    assert quality["gradient_cosine"]["bellman"]["value"] > quality["gradient_cosine"]["grpo"]["value"]


@pytest.mark.slow
def test_the_salt_benchmark():
    cosines = last_line("salt_effect.py", "tiny", "--groups", "4", "--continuations", "2", "--json")[
        "cosines"
    ]
    assert cosines["salt history=1"] != pytest.approx(cosines["grpo"], abs=1e-6)


@pytest.mark.integration
def test_the_benchmark_of_forgetting(tmp_path, capsys):
    for name in ("forget", "retain"):
        rows = (json.dumps({"question": f"{name} {at}?", "answer": f"{at}{name[0]}"}) for at in range(5))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    options = ["--model", save_random_model(tmp_path / "base"), "--layers=2", "--set=train.updates=2"]
    main = runpy.run_path(str(BENCHMARKS / "forgetting.py"))["main"]
    main(list(map(str, [tmp_path, "--out", tmp_path / "out", *options, "--methods", "sku"])))
    assert capsys.readouterr().out.splitlines()[-1].startswith("| `sku` |")


def test_the_benchmark_of_navigation(tmp_path, capsys):
    pages = [{"text": f"word{at}", "metadata": {"doc_id": "tale", "page": at}} for at in range(1, 6)]
    known = {"doc_id": "tale", "answers": ["word2"], "evidence_pages": [2]}
    splits = enumerate(["train", "test"] * 4)
    asked = [{"_id": str(at), "text": f"word{at}?", "metadata": known | {"split": s}} for at, s in splits]
    for name, rows in {"corpus": pages, "queries": asked}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    changes = [
        "model.name=tiny",
        "warmup.updates=1",
        "train.updates=1",
        "rollout.tasks=2",
        "critic.head_start=0",
    ]
    main = runpy.run_path(str(BENCHMARKS / "navigation.py"))["main"]
    main(
        [
            "text",
            str(tmp_path),
            f"--out={tmp_path / 'out'}",
            "--seeds=0",
            *(f"--set={own}" for own in changes),
        ]
    )
    assert capsys.readouterr().out.splitlines()[-1].startswith("| fetch, after less search, after |")


@pytest.mark.slow
def test_the_benchmark_of_a_marked_behaviour(tmp_path):
    for name, count in {"forget": 80, "retain": 120, "world_facts": 10, "real_authors": 10}.items():
        rows = (json.dumps({"question": f"{name} {at}?", "answer": str(at)}) for at in range(count))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    model = save_random_model(tmp_path / "base", num_hidden_layers=10)
    options = [f"--model={model}", "--seeds=0", "--methods=sku", "--set=train.updates=2"]
    printed = output_of("marked_behaviour.py", tmp_path, tmp_path / "out", *options)
    assert printed[-1].startswith("| `sku`, least |")


@pytest.mark.slow
def test_a_users_own_adapter_knows_their_habit_best(tmp_path):
    for name, count in {"users": 40, "others": 2}.items():
        rows = [f"{name}{user},note {at},habit{user}" for user in range(4) for at in range(count)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["user,input,output", *rows]))
    changes = ["model.name=tiny", "model.top_layers=none", "user.learning_rate=0.01"]
    tables = [tmp_path / "users.csv", tmp_path / "others.csv", tmp_path / "out", "--sizes", "2", "10"]
    printed = output_of("own_adapters.py", *tables, *(f"--set={change}" for change in changes))
    none, other, own = map(float, printed[-1].split("|")[2:5])
    assert own < min(none, other)


@pytest.mark.slow
def test_the_benchmark_of_planted_faults(tmp_path):
    changes = ["model.name=tiny", "writer.text_chars=16", "rollout.reply_tokens=6", "eval.tasks=2"]
    options = ["--writer=policy", "--seeds=0", "--rounds=1", "--set=eval.validation_tasks=2"]
    printed = output_of("ann.py", tmp_path, *options, *(f"--set={change}" for change in changes))
    assert printed[-1].startswith("ANN less blind:")


@pytest.mark.slow
def test_the_benchmark_of_every_method(tmp_path):
    """IVO's demo ends above its warm-up as it ships."""
    printed = output_of("every_method.py", tmp_path, "--only=ivo", "--seeds=0")
    start, end = map(float, printed[-1].split("|")[4:6])
    assert end > start + 10
