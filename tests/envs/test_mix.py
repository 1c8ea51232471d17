from collections import Counter

import pytest
from support.runs import refusal

from saltus import logs
from saltus.train import evaluate, train

MIXED = """
[model]
name = "tiny"
[env]
name = "mix"
[env.of.quiz]
weight = 3
hops = 1
[env.of.ice]
name = "lake"
size = 3
process = true
[rollout]
tasks = 4
group_size = 2
concurrency = 4
[train]
updates = 2
[eval]
tasks = 8
every = 0
by = ["env"]
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "mixed.toml").write_text(MIXED)
    return tmp_path / "mixed.toml"


@pytest.mark.integration
def test_environments_are_drawn_by_weight_and_reported_apart(recipe, tmp_path):
    summary = train(recipe, out=tmp_path / "run")
    episodes = logs.read(tmp_path / "run/episodes")
    assert Counter(e.metadata["env"] for e in episodes) == {"quiz": 12, "ice": 4}
    assert all(e.task_id.startswith(f"{e.metadata['env']}/") for e in episodes)
    assert len({e.task_id for e in episodes}) == 8
    assert all(("frozen lake" in e.system) == (e.metadata["env"] == "ice") for e in episodes)
    assert {kind: result["episodes"] for kind, result in summary.after.by.items()} == {
        "env=ice": 2,
        "env=quiz": 6,
    }
    assert evaluate(tmp_path / "run").by == summary.after.by


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("env.of.ice.weight=0", "env.of.ice.weight"),
        ("env.of.ice.sizes=3", "did you mean 'env.of.ice.size'"),
        ("env.of.ice.name=mix", "a mix cannot hold another mix"),
        ("env.process=true", "a mix has only tables"),
    ],
)
def test_a_faulty_mix_is_refused(recipe, capsys, change, message):
    assert message in refusal(capsys, "train", recipe, "--set", change)
