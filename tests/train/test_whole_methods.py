"""`method = X` brings the whole method and none of its demo, and a user's parts are checked as ours are."""

import pickle

import pytest
from support.plugins import installed
from support.runs import metrics_of

from saltus import SaltusError, declare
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


@declare(needs=["gruops"])
def misspelt(group):
    return [0.0] * len(group)


@declare(gives=["labels"], prevents=["replay"])
class Labelling(Source):
    pass


def test_a_users_parts_are_checked_by_the_same_rule():
    changes = {"credit.method": reads_labels}
    with pytest.raises(SaltusError, match="reads_labels needs 'labels'"):
        load_recipe("quiz", changes)
    with pytest.raises(SaltusError, match="needs 'gruops'; did you mean 'groups'"):
        load_recipe("quiz", {"credit.method": misspelt})
    assert load_recipe("quiz", changes | {"source.name": Labelling}).source.needs == {"environment"}
    with pytest.raises(SaltusError, match=r"played again .* which the source .*Labelling does not allow"):
        load_recipe("refuel", {"source.name": Labelling})


def test_a_bound_recipe_goes_to_another_process(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def term(tokens, power: int = 1):\n    return tokens.logprobs**power\n"
    )
    recipe = load_recipe("staged", {"objective.mine": {"name": f"{tmp_path}/mine.py:term", "power": 2}})
    assert pickle.loads(pickle.dumps(recipe)).model_dump() == recipe.model_dump()


def test_another_package_adds_a_method(tmp_path):
    with installed(tmp_path, "tenfold"):
        assert load_recipe("quiz", {"method": "tenfold"}).credit["factor"] == 10
        train("tenfold", {"model.name": "tiny", "train.updates": 1}, out=tmp_path / "run")
        assert load_recipe(tmp_path / "run").about.method == "tenfold" and metrics_of(tmp_path / "run")


def test_a_faulty_plugin_is_named(tmp_path):
    with installed(tmp_path, "salt"), pytest.raises(SaltusError, match="both have the name 'salt'"):
        load_recipe("lake")
    with installed(tmp_path, "tenfold") as folder:
        (folder / "method.toml").unlink()
        with pytest.raises(SaltusError, match="must name a package that holds a method"):
            load_recipe("lake")


def test_a_plain_recipe_may_be_called_method(tmp_path):
    (tmp_path / "method.toml").write_text('extends = "dapo"')
    assert load_recipe(tmp_path / "method.toml").credit == load_recipe("dapo").credit


def test_a_stored_run_finds_a_bundled_file_that_has_moved(tmp_path):
    (tmp_path / "recipe.toml").write_text(
        'format = 1\n[engine]\n[env]\nname = "sums"\n[agent]\nname = "teams"\n'
        'file = "/gone/site-packages/saltus/recipes/teams/solve.toml"\n'
    )
    assert load_recipe(tmp_path).agent.settings["file"].is_file()
