"""`method = X` brings the whole method and none of its demo, and a user's parts are checked as ours are."""

import importlib
import pickle
import sys

import pytest
from support.runs import metrics_of

from saltus import SaltusError, declare, registry
from saltus.recipe.load import load_recipe
from saltus.train import Source, train


def test_a_method_brings_its_agent_and_roles():
    recipe = load_recipe("quiz", {"method": "m_grpo"})
    assert recipe.agent.name == "delegating" and recipe.rollout.roles["worker"].adapter == "worker"


def test_a_method_brings_its_stages_and_no_toy_size():
    assert list(load_recipe("desk", {"method": "rc_grpo"}).stages) == ["condition"]
    assert load_recipe("dapo").credit["longest"] == 12
    assert load_recipe("quiz", {"method": "dapo"}).credit["longest"] > 1000


@pytest.mark.parametrize("before", ["m_grpo", "rc_grpo", "ergo", "magrpo", "dpo", "ppo"])
def test_a_method_takes_all_its_own_away_with_it(before):
    recipe = load_recipe(before, {"method": "grpo"})
    assert (recipe.agent.name, recipe.source.name, recipe.credit.name) == ("chat", "rollouts", "grpo")
    assert not (recipe.rollout.roles or recipe.stages or recipe.select or recipe.critic)
    assert recipe.train.updates and recipe.train.minibatches == 1


def test_what_describes_the_task_stays(tmp_path):
    (tmp_path / "mine.toml").write_text(
        '[env]\nname = "quiz"\n[agent]\nsystem = "Be brief."\n[credit]\nkeys = ["observation"]\n'
        '[objective.entropy]\nweight = 0.3\n[stages.first]\nmethod = "sft"\n'
    )
    recipe = load_recipe(tmp_path / "mine.toml", {"method": "t2po"})
    assert recipe.agent["system"] == "Be brief." and recipe.credit["keys"] == ["observation"]
    assert recipe.objective.entropy.weight == 0.3 and list(recipe.stages) == ["first"]


async def my_agent(env, model):
    await env.step("look")


def test_a_users_agent_is_not_replaced_silently(tmp_path):
    (tmp_path / "mine.toml").write_text(f'[env]\nname = "quiz"\n[agent]\nname = "{__name__}:my_agent"\n')
    assert load_recipe(tmp_path / "mine.toml", {"method": "gspo"}).agent.part is my_agent
    with pytest.raises(SaltusError, match="brings the agent delegating, and the recipe has"):
        load_recipe(tmp_path / "mine.toml", {"method": "matpo"})


@declare(needs=["labels"])
def reads_labels(group):
    return [0.0] * len(group)


@declare(gives=["labels"], prevents=["replay"])
class Labelling(Source):
    pass


def test_a_users_parts_are_checked_by_the_same_rule():
    changes = {"credit.method": reads_labels}
    with pytest.raises(SaltusError, match="reads_labels needs 'labels'"):
        load_recipe("quiz", changes)
    assert load_recipe("quiz", changes | {"source.name": Labelling}).source.needs == {"environment"}
    with pytest.raises(SaltusError, match=r"played again .* which the source .*Labelling does not allow"):
        load_recipe("refuel", {"source.name": Labelling})


def test_a_bound_recipe_goes_to_another_process(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def term(tokens, power: int = 1):\n    return tokens.logprobs**power\n"
    )
    recipe = load_recipe("staged", {"objective.mine": {"name": f"{tmp_path}/mine.py:term", "power": 2}})
    assert pickle.loads(pickle.dumps(recipe)).model_dump() == recipe.model_dump()


METHOD = """
[about]
summary = "Only the last step"
source = "original"
[provides]
credit.last_step = "credit:last_step"
[credit]
method = "last_step"
[demo]
extends = "quiz"
credit.scale = 2
"""
ESTIMATOR = """
def last_step(group, scale: float = 1.0):
    return [[0.0] * (len(e.steps) - 1) + [scale * (e.reward - 0.5)] for e in group]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def forget():
        importlib.invalidate_caches()
        registry.entries.cache_clear()
        registry.provided.cache_clear()

    def install(name, target=None):
        (folder := tmp_path / "their_package" / name).mkdir(parents=True)
        (folder / "method.toml").write_text(METHOD)
        (folder / "credit.py").write_text(ESTIMATOR)
        (info := tmp_path / "theirs-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[saltus.methods]\n{name} = their_package.{target or name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield install
    monkeypatch.undo()
    for module in [name for name in sys.modules if name.startswith("their_package")]:
        del sys.modules[module]
    forget()


def test_another_package_adds_a_method(install, tmp_path):
    install("last_step")
    assert load_recipe("lake", {"method": "last_step"}).credit["scale"] == 1
    short = {
        "model.name": "tiny",
        "warmup.updates": 0,
        "train.updates": 1,
        "rollout.tasks": 1,
        "eval.tasks": 1,
    }
    train("last_step", short, out=tmp_path / "run")
    assert load_recipe(tmp_path / "run").credit["scale"] == 2 and metrics_of(tmp_path / "run")[0]["grad_norm"]


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [("salt", None, "both have the name 'salt'"), ("mine", "absent", "must name a package that holds")],
)
def test_a_faulty_plugin_is_named(install, name, target, message):
    install(name, target)
    with pytest.raises(SaltusError, match=message):
        load_recipe("lake")


def test_a_stored_run_finds_a_bundled_file_that_has_moved(tmp_path):
    (tmp_path / "recipe.toml").write_text(
        'format = 1\n[engine]\n[env]\nname = "sums"\n[agent]\nname = "teams"\n'
        'file = "/gone/site-packages/saltus/recipes/teams/solve.toml"\n'
    )
    assert load_recipe(tmp_path).agent.settings["file"].is_file()
