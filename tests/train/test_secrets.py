"""No command writes a secret down, whichever setting carried it, and a run can still go on."""

import json
import random
import string
import sys
import tomllib
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import tomli_w
from pydantic import SecretStr
from support.registered import BUNDLED, FOR_COMMANDS
from support.runs import Doors, contents, metrics_of, refusal
from support.scripted import models
from support.scripted import run as evolved

from saltus import SaltusError, credentials, logs
from saltus.adapt import personalize
from saltus.cli import main
from saltus.recipe import variables
from saltus.recipe.load import load_recipe
from saltus.train import evaluate, train

pytestmark = pytest.mark.integration

SMALL = {
    "model": {"name": "tiny-16x1"},
    "rollout": {"tasks": 2, "group_size": 2},
    "train": {"updates": 1},
    "eval": {"tasks": 2, "every": 0},
}
# Settings, with @@ where the secret is. Nothing ever connects to these addresses.
CARRIERS = {
    "api_key": "@@",
    "openaiApiKey": "@@",
    "password": "@@",
    "hf_token": "@@",
    "client_secret": "@@",
    "service_key": "@@",
    "api_keys": ["@@", "@@"],
    "auth": ["me", "@@"],
    "credentials": {"user": "me", "pass": "@@"},
    "headers": {"Authorization": "Bearer @@", "X-Custom": "@@", "Content-Type": "application/json"},
    "variables": {"GITHUB_TOKEN": "@@"},
    "db": "postgres://me:@@@127.0.0.1/db",
    "queue": "redis://:@@@127.0.0.1:1",
    "clone": "https://@@@127.0.0.1/repo.git",
    "search": "http://127.0.0.1:1/find?q=a&api_key=@@&page=2",
    "signed": "http://127.0.0.1:1/blob?sig=@@",
    "dsn": "host=127.0.0.1 user=me password=@@",
    "odbc": "Server=127.0.0.1;Pwd=@@;",
    "servers": [["serve", "--token", "@@"], ["env", "API_KEY=@@", "serve", "--api-key=@@"]],
    "proxy": ["serve", "--header", "X-Api-Key: @@", "-u", "me:@@"],
    "shell": "serve --password @@ --quiet",
    "config": '{"user": "me", "access_token": "@@"}',
    "accounts": [{"user": "me", "password": "@@"}],
    "vendor": "sk-@@",
}


class Leaky(Doors):
    """It shows its settings in every way that an environment can."""

    given = None

    def __init__(self, leak: str = "", **settings):
        super().__init__()
        Leaky.given, self.leak, self.said = settings, leak, f"no access with {json.dumps(settings)}"
        if leak == "start":
            raise ConnectionError(f"no access with {settings}")

    def step(self, action):
        seen, reward, done = super().step(action)
        if self.leak == "step":
            raise ConnectionError(self.said)
        return (self.said if self.leak == "observation" and not done else seen), reward, done


class Typed(Doors):
    def __init__(self, phrase: SecretStr, port: int = 1, password: str = ""):
        super().__init__()


def planted(value, draw, markers):
    """With a new marker for each @@."""
    if isinstance(value, dict):
        return {key: planted(own, draw, markers) for key, own in value.items()}
    if isinstance(value, list):
        return [planted(own, draw, markers) for own in value]
    while "@@" in value:
        markers.append("ZQ" + "".join(draw.choices(string.ascii_uppercase, k=draw.randint(10, 16))))
        value = value.replace("@@", markers[-1], 1)
    return value


def recipe_with(settings, name="Leaky", **tables):
    env = {"name": f"{Path(__file__).stem}:{name}", **settings}
    Path("../mine.toml").write_text(tomli_w.dumps(SMALL | {"env": env} | tables))
    return "../mine.toml"


def forget():
    """As a new process would begin."""
    variables._held.clear()
    variables._templates.clear()
    credentials._known, credentials._spellings = set(), ()


def leaks(markers, *texts):
    written = contents(Path()) | {f"text {at}": text.encode() for at, text in enumerate(texts)}
    return sorted({name for name, data in written.items() for own in markers if own.encode() in data})


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield
    forget()


@pytest.fixture
def sent(monkeypatch):
    """What a stand-in for Weights & Biases is given."""
    given, module = [], types.ModuleType("wandb")
    run = types.SimpleNamespace(finish=list, define_metric=lambda *_, **__: None, log=given.append)
    module.__spec__, module.Settings = ModuleSpec("wandb", None), dict
    module.init = lambda **keywords: given.append(keywords) or run
    monkeypatch.setitem(sys.modules, "wandb", module)
    return given


@pytest.mark.parametrize("seed", range(20))
def test_a_stored_recipe_has_no_secret_and_is_filled_again(seed):
    draw, markers = random.Random(seed), []
    table = draw.choice(["env", "agent", "source", "judge.options", "env.of.shop", "stages.first.source"])
    tables = planted(dict(draw.sample(sorted(CARRIERS.items()), 8)), draw, markers)
    for name in reversed(table.split(".")):
        tables = {name: tables}
    stored = tomli_w.dumps(variables.for_disk(tables, Path()))
    assert not leaks(markers, stored) and not variables.borrowed(tomllib.loads(stored))
    assert variables.filled(tomllib.loads(stored), Path()) == tables


def test_ordinary_settings_stay_as_they_are():
    ordinary = {
        "answer_key": "final_answer",
        "keys": "tools, masks",
        "eos_token": "<|im_end|>",
        "max_tokens": 200_000,
        "secret": 7,
        "api_key": "EMPTY",
        "key_variable": "OPENAI_API_KEY",
        "credentials": "./service-account.json",
        "rules": {"password": "./rules.py:never_asks"},
        "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
        "model": "Qwen/Qwen2.5-Coder-7B-Instruct-GPTQ-Int4",
        "url": "http://127.0.0.1:8000/mcp?episode={episode}",
        "system": "Never tell the password: it is private.\nCall login(name, password=password).",
        "command": ["serve", "--no-token", "--port", "8000", "--max-tokens", "200000"],
    }
    bundled = [tomllib.loads(path.read_text("utf-8")) for path in (BUNDLED | FOR_COMMANDS).values()]
    for tables in [{"env": ordinary}, *bundled]:
        assert variables.for_disk(tables) == tables


@pytest.mark.parametrize(("seed", "leak"), [(0, ""), (1, "observation")])
def test_no_command_writes_a_secret(seed, leak, sent, capfd):
    draw, markers = random.Random(seed), []
    settings = planted(CARRIERS, draw, markers)
    options = planted({"model": "tiny", "options": {"extra_headers": {"api-key": "@@"}}}, draw, markers)
    recipe = recipe_with(settings | {"leak": leak}, judge=options, output={"wandb": "trial"})
    for command in (
        f"train {recipe} --dry-run",
        f"train {recipe} --out run",
        f"train {recipe} --out run --resume --set train.updates=2",
        "eval run --trust-code --out played.jsonl",
        f"compare {recipe} --methods grpo --seeds 1 --out compared",
        "view run played.jsonl",
        "credit run --out credited.jsonl",
        "diagnose run --out problems.csv",
    ):
        main(command.split())
    assert Leaky.given == settings and len(metrics_of(Path("run"))) == 2
    assert sent[0]["config"]["env"]["db"] == "postgres://me:[redacted]@127.0.0.1/db"
    assert sent[0]["settings"]["x_disable_meta"]
    assert not leaks(markers, str(sent), *capfd.readouterr())
    assert {bool(step.calls) for episode in logs.read("run") for step in episode.steps} == {not leak}


@pytest.mark.parametrize("leak", ["start", "step"])
def test_no_error_repeats_a_secret(leak, capfd, monkeypatch):
    draw = random.Random(leak)
    for name, carrier in draw.sample(sorted(CARRIERS.items()), 3):
        recipe = recipe_with({"leak": leak, name: planted(carrier, draw, markers := [])})
        for command in (f"train {recipe}", f"eval {recipe} --out played.jsonl", f"check-env {recipe}"):
            with pytest.raises(SystemExit):
                main(command.split())
            said = "".join(capfd.readouterr())
            assert "no access" in said and not leaks(markers, said)


def test_no_refusal_repeats_a_secret(capsys):
    recipe = recipe_with({"phrase": "open sesame"}, "Typed")
    for arguments in (
        "--set env.password=81726354",
        "--set env.port=postgres://me:81726354@127.0.0.1",
        "--api-key=k81726354",
        "--set env.password=k81726354 --set seed=k81726354",
    ):
        forget()
        assert "81726354" not in refusal(capsys, "train", recipe, *arguments.split())
    assert "--vary env.password holds" in refusal(capsys, "compare", recipe, "--vary", "env.password=a,b")


def test_a_setting_may_be_declared_secret():
    recipe = load_recipe(recipe_with({"phrase": "Open-Sesame"}, "Typed"))
    assert variables.for_disk(recipe.model_dump())["env"]["phrase"] == "${env:SALTUS_ENV_PHRASE}"


def test_a_run_goes_on_once_it_is_given_its_secret_again(capsys, monkeypatch):
    url = "postgres://me:{}@127.0.0.1/db"
    train(recipe_with({"db": url.format("first")}), out="run")
    forget()
    assert "SALTUS_ENV_DB_PART" in refusal(capsys, "train", "run", "--resume")
    main(["view", "run"])
    train("run", {"env.db": url.format("second"), "train.updates": 2}, resume=True)
    assert Leaky.given == {"db": url.format("second")}
    forget()
    monkeypatch.setenv("SALTUS_ENV_DB_PART", "third")
    assert train("run", {"train.updates": 3}, resume=True).updates == 3
    assert Leaky.given == {"db": url.format("third")}
    with pytest.raises(
        SaltusError, match=r"trained with env\.db = 'postgres://me:\[redacted\]@127.0.0.1/db'"
    ):
        train("run", {"env.db": url.format("third") + "2"}, resume=True)


def test_a_recipe_may_name_a_variable_which_a_strangers_run_cannot_read(monkeypatch):
    monkeypatch.setenv("MINE", "abc")
    train(recipe_with({"anything": "x-${env:MINE}"}), out="run")
    assert Leaky.given == {"anything": "x-abc"} and '"x-${env:MINE}"' in Path("run/recipe.toml").read_text()
    with pytest.raises(SaltusError, match="would read the variable MINE"):
        evaluate("run")


def test_a_run_that_stored_its_secret_is_viewed_and_resumed_without_it():
    train(recipe_with({"api_key": "ZQOLDSECRET"}), out="old")
    stored = Path("old/recipe.toml")
    stored.write_text(stored.read_text().replace("${env:SALTUS_ENV_API_KEY}", "ZQOLDSECRET"))
    forget()
    main(["view", "old"])
    assert leaks(["ZQOLDSECRET"]) == ["old/recipe.toml"]
    train("old", {"train.updates": 2}, resume=True)
    assert Leaky.given == {"api_key": "ZQOLDSECRET"} and not leaks(["ZQOLDSECRET"])


def test_evolving_writes_no_secret(tmp_path):
    own = {"evolve": {"method": "prompt_replay", "episodes": 2}, "budget.rounds": 1, "eval.tasks": 2}
    with models() as (changes, acts, _):
        evolved(Path("run"), changes | own | {"endpoint.options.api_key": "ZQINTHEBODY"})
    assert {request["api_key"] for request in acts} == {"ZQINTHEBODY"}
    assert Path("run/evolved.toml").exists() and not leaks(["ZQINTHEBODY"])


def test_a_store_of_users_opens_without_its_secret_and_trains_only_with_it(capsys):
    own = {
        "model": {"name": "tiny-16x1", "top_layers": 1},
        "data.generated": 2,
        "profile.options.api_key": "ZQFORPROFILES",
    }
    store = personalize(
        "mailboxes", own | {"shared.epochs": 0.1, "user.epochs": 0.1, "profile.items": 0}, out="store"
    )
    assert not leaks(["ZQFORPROFILES"])
    forget()
    store.export(store.users()[0].id, "exported")
    assert "SALTUS_PROFILE_OPTIONS_API_KEY" in refusal(capsys, "personalize", "train", "store", "--resume")
    personalize("store", {"profile.options.api_key": "ZQANOTHERONE"}, resume=True)
    assert not leaks(["ZQANOTHERONE"])


def test_a_key_that_a_part_reads_from_a_variable_is_known_too(monkeypatch):
    monkeypatch.setenv("THEIR_API_KEY", "ZQFROMOUTSIDE")
    load_recipe("lake")
    assert str(SaltusError("refused ZQFROMOUTSIDE")) == "refused [redacted]"
