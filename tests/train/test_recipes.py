"""A faulty recipe is refused in one line, before any model loads."""

import pytest
from support.registered import BUNDLED
from support.runs import refusal

from saltus import parts, registry
from saltus.engine import Engine
from saltus.recipe.layers import load_settings
from saltus.recipe.load import load_recipe
from saltus.train.folder import RunFolder


@pytest.fixture(autouse=True)
def no_model_loads(monkeypatch, tmp_path):
    monkeypatch.setattr(Engine, "load", lambda *arguments, **keywords: pytest.fail("a model was loaded"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("train.updtes=3", "did you mean 'train.updates'"),
        ("trian.updates=3", "'train.updates'"),
        ("train.updtes=none", "did you mean 'train.updates'"),
        ("sed=3", "did you mean 'seed'"),
        ("train.group_size=3", "did you mean 'rollout.group_size'"),
        ("train.lr=0.1", "train.learning_rate"),
        ("env.slipery=true", "did you mean 'env.slippery'"),
        ("agent.histroy=2", "did you mean 'agent.history'"),
        ("credit.gama=0.5", "did you mean 'credit.gamma'"),
        ("credit.metod=salt", "did you mean 'credit.method'"),
        ("credit.method=gigp", "did you mean 'gigpo'"),
        ("objective.entropy.wieght=1", "did you mean 'objective.entropy.weight'"),
        ("objective.kl=0.1", "did you mean 'objective.kl.weight'"),
        ("objective.entorpy.weight=1", "did you mean 'entropy'"),
        ("objective.agregation=step_mean", "did you mean 'objective.aggregation'"),
        ("objective.clipped.clip=-1", "objective.clipped.clip = -1 will not do"),
        ("train.updates=many", "train.updates = 'many' will not do; it should be a valid integer"),
        ("train.updates=true", "train.updates = True will not do"),
        ("train.learning_rate=nan", "finite"),
        (
            "agent.file=teams.toml",
            "no setting of chat, the default; set agent.name to one that has it: teams",
        ),
        ("train.minibatches=999", "only 256 episodes"),
        ("agent.history=all", "'full'"),
        ("agent.system=1802", """quote it twice, as in --set 'agent.system="1802"'"""),
        ("env.name=./mine.py:my game", "say which environment in"),
        ("env=house", "env is a table"),
        ("seed.x=1", "seed"),
        ("seed", "key=value"),
        ("env.name=./missing.py:Env", "no file"),
        ("env.name=json:JSONDecoder", "has no reset"),
        ("agent.name=json:dumps", "async def"),
        ("engine.device=tpu", "not on this machine"),
        ("model.template=missing.jinja", "no file"),
        ("warmup.teacher=randon", "random, expert or a file"),
    ],
)
def test_a_faulty_change(change, said, capsys, tmp_path):
    assert said in refusal(capsys, "train", "lake", "--set", change)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (b"[env]\nname = lake", "line 2"),
        (b"seed = 1", "env.name must name the environment"),
        (b"format = 2", "newer Saltus"),
        ("seed = 1".encode("utf-16"), "UTF-8"),
        (b"[env]\nname = 'lake'\n[objective.clipped]\nweight = 0", "nothing to train"),
    ],
)
def test_a_faulty_file(text, said, capsys, tmp_path):
    (tmp_path / "mine.toml").write_bytes(text)
    assert said in refusal(capsys, "train", "mine.toml")


def test_a_dry_run_refuses_what_training_would(capsys):
    assert "run it with saltus evolve" in refusal(capsys, "train", "polca", "--dry-run")


def test_a_missing_recipe(capsys):
    assert "did you mean 'lake'" in refusal(capsys, "train", "lak")
    assert "as env.name" in refusal(capsys, "train", "game.py:Game")
    assert "--set train.updates=20" in refusal(capsys, "train", "lake", "--updates", "3")
    assert "no recipe at mine.toml" in refusal(capsys, "eval", "mine.toml")


@pytest.mark.integration
@pytest.mark.parametrize("name", BUNDLED)
def test_a_resolved_recipe_is_complete_and_reads_back(name, tmp_path):
    declared = parts.parameters(registry.load("env", load_settings(BUNDLED[name], {}).env["name"]))
    needed = {f"env.{key}": "given" for key, own in declared.items() if own.default is own.empty}
    needed |= {"env.reward": "operator:add"} if name == "rows" else {}
    RunFolder(tmp_path).begin(recipe := load_recipe(name, needed), 0)
    assert load_recipe(tmp_path) == recipe
    assert all(key in (tmp_path / "recipe.toml").read_text() for key in ("reply_tokens", "clip", "date"))


def test_swapping_a_method_leaves_out_what_it_does_not_take_and_says_so(caplog):
    caplog.set_level("INFO")
    assert "history" not in load_recipe("salt", {"credit.method": "grpo"}).credit
    assert "credit.base, credit.history" in caplog.text


def test_a_users_parts_are_found_beside_the_recipe(tmp_path):
    (folder := tmp_path / "my recipes").mkdir()
    (folder / "mine.py").write_text(
        "def length(tokens, power: int = 1):\n    return tokens.logprobs**power\n"
    )
    table = '[env]\nname = "lake"\n[objective.mine]\nname = "./mine.py:length"\nweight = 2\npower = 3\n'
    (folder / "mine.toml").write_bytes(b"\xef\xbb\xbf" + table.replace("\n", "\r\n").encode())
    terms = load_recipe(folder / "mine.toml").objective.build().terms
    assert {term.function.__name__: (term.weight, term.settings.get("power")) for term in terms} == {
        "clipped": (1, None),
        "length": (2, 3),
    }


def test_values_on_the_command_line():
    given = [
        "a=1e-3",
        "b=True",
        'c=["x", 2]',
        "d=org/model",
        "e=1 # not a comment",
        "f=none",
        'g="12"',
        "h=x=y",
        "i=",
    ]
    expected = [0.001, True, ["x", 2], "org/model", "1 # not a comment", None, "12", "x=y", ""]
    assert list(parts.parse_assignments(given).values()) == expected


def test_an_edited_file_is_loaded_anew(tmp_path):
    for answer in (1, 2):
        (tmp_path / "mine.py").write_text(f"def part():\n    return {answer}\n")
        assert parts.load("./mine.py:part", {}, "part")() == answer


def test_a_recipe_extends_another(tmp_path, capsys):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/mine.py").write_text("def part(group, size=1):\n    return [0] * len(group)\n")
    (tmp_path / "base/a.toml").write_text(
        'extends = "salt"\n[credit]\nmethod = "./mine.py:part"\n[env]\nplaces = 3'
    )
    (tmp_path / "b.toml").write_text('extends = "base/a.toml"\n[credit]\nsize = 2\n[train]\nepochs = 2')
    recipe = load_recipe("b.toml")
    assert recipe.credit == {"method": f"{tmp_path.resolve() / 'base/mine.py'}:part", "size": 2}
    assert (recipe.env["places"], recipe.env["closed"], recipe.train.updates, recipe.train.epochs) == (
        3,
        False,
        40,
        2,
    )
    for text, said in [('extends = "c.toml"', "extends itself"), ('extends = "lak"', "did you mean 'lake'")]:
        (tmp_path / "c.toml").write_text(text)
        assert said in refusal(capsys, "train", "c.toml")


def test_the_objectives_own_keys_reach_it():
    given = {"aggregation": "step_mean", "invalid_penalty": 0.7, "length": 9}
    objective = load_recipe("lake", {"objective": given}).objective.build()
    assert {key: getattr(objective, key) for key in given} == given
