"""A store of users, through the commands and the server."""

import asyncio
import json
import re
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tomli_w
import torch
from peft import AutoPeftModelForCausalLM
from safetensors import SafetensorError
from safetensors.torch import load_file
from support.endpoints import endpoint
from support.models import relative_error, save_random_model
from support.runs import contents, refusal
from support.serving import serve_in_thread

from saltus import SaltusError
from saltus.adapt import UserStore, add_history, evaluate_users, personalize
from saltus.adapt.users import training
from saltus.adapt.users.evaluation import WAYS
from saltus.adapt.users.serving import open_users
from saltus.cli import main
from saltus.serve.protocol import ApiError, Chat

pytestmark = pytest.mark.integration

WORDS = ["tea", "jam", "pie", "yes", "no", "maybe"]
NAMES = {"../x": "Y", "Ann": "N", "ann": "M", "a b/\\ é": "Q", "-": "Z"}
SMALL = {
    "model.top_layers": 2,
    "profile": {"items": 2, "reply_tokens": 3},
    "user": {"epochs": 20, "learning_rate": 0.02},
    "eval.reply_tokens": 2,
    "prompt.mixed": False,
    "data.case_sensitive": True,
}


def table(path, answers, things=WORDS[:3]):
    rows = (
        {"user": user, "input": f"{thing}?", "output": own}
        for user, own in answers.items()
        for thing in things
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("users")
    return SMALL | {
        "model.name": save_random_model(folder / "base", words=WORDS),
        "data.users": table(folder / "users.jsonl", NAMES),
        "data.others": table(folder / "others.jsonl", {"other": "A", "another": "B"}),
    }


@pytest.fixture(scope="module")
def trained(changes, tmp_path_factory):
    return personalize("oppu", changes, out=tmp_path_factory.mktemp("parent") / "store").path


@pytest.fixture
def store(trained, tmp_path):
    return UserStore(shutil.copytree(trained, tmp_path / "store"))


def weights(store):
    return {user.id: (user.adapter / "adapter_model.safetensors").read_bytes() for user in store.users()}


def test_ids_are_data(trained):
    users = UserStore(trained).users()
    assert {user.id for user in users} == NAMES.keys() and list(trained.parent.iterdir()) == [trained]
    assert {user.adapter.parents[1] for user in users} == {trained / "users"}
    assert len({str(user.adapter).casefold() for user in users}) == len(NAMES)


def test_one_users_data_changes_no_other_adapter(changes, trained, tmp_path):
    others = table(tmp_path / "users.jsonl", {"first": "K"} | NAMES | {"../x": "something else"})
    ours = weights(personalize("oppu", changes | {"data.users": others}, out=tmp_path / "again"))
    assert [name for name, own in weights(UserStore(trained)).items() if ours[name] != own] == ["../x"]


def test_adding_history_touches_one_user(store, tmp_path):
    before = contents(store.path)
    assert add_history(store.path, table(tmp_path / "new.jsonl", {"Ann": "N"}, ["pie", "no"])) == ["Ann"]
    changed = {name for name, data in contents(store.path).items() if before.get(name) != data}
    assert {name.split("/")[1] for name in changed} == {store.folder("Ann").name}
    assert len(store.find("Ann").history) == 4 and add_history(store.path, tmp_path / "new.jsonl") == []
    add_history(store.path, tmp_path / "new.jsonl", replace=True)
    assert len(store.find("Ann").history) == 2


def test_a_deleted_user_leaves_nothing_and_stays_deleted(store, changes, tmp_path, capsys):
    secret = table(tmp_path / "secret.jsonl", {"Zelda": "SECRET"})
    add_history(store.path, secret)
    for name in ("Zelda", "-"):
        main(["personalize", "delete", str(store.path), name])
    everything = b"".join(name.encode() + data for name, data in contents(store.path).items()).lower()
    assert b"zelda" not in everything and b"secret" not in everything
    assert len(personalize("oppu", changes, out=store.path, resume=True).users()) == len(NAMES) - 1
    capsys.readouterr()
    assert "has no user 'Zelda'" in refusal(capsys, "personalize", "delete", store.path, "Zelda")
    main(["personalize", "add", str(store.path), str(secret)])
    assert "1 deleted users" in capsys.readouterr().err and not UserStore(store.path).find("Zelda")
    main(["personalize", "add", str(store.path), str(secret), "--restore", "Zelda"])
    assert UserStore(store.path).find("Zelda")


def test_resuming_gives_the_same_adapters(changes, trained, tmp_path, monkeypatch):
    real, count = training.run_phase, []

    def run_phase(*given):
        count.append(1)
        if len(count) in (1, 4):
            raise KeyboardInterrupt
        return real(*given)

    monkeypatch.setattr(training, "run_phase", run_phase)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            personalize("oppu", changes, out=tmp_path, resume=True)
    assert weights(personalize(tmp_path, resume=True)) == weights(UserStore(trained))
    assert len(count) == len(NAMES) + 2


@pytest.mark.parametrize("kind", ["lora", "ia3", "dora", "lokr"])
def test_an_exported_adapter_stands_alone(kind, changes, tmp_path, monkeypatch):
    own = {"model.adapter": kind, "data.users": table(tmp_path / "one.jsonl", {"u": "Y"}), "user.epochs": 2}
    store = personalize("oppu", changes | own | {"profile.items": 0}, out=tmp_path / "store")

    @torch.no_grad()
    def logits(folder):
        return AutoPeftModelForCausalLM.from_pretrained(folder)(torch.tensor([[5, 6, 7]])).logits

    expected = logits(store.users()[0].adapter)
    main(["personalize", "export", str(store.path), "u", "--out", str(tmp_path / "mine")])
    shutil.rmtree(store.path)
    monkeypatch.chdir(tmp_path / "mine")
    assert relative_error(logits("."), expected) < 1e-5
    assert (tmp_path / "mine/model").exists() == (kind != "lora")


def test_the_server_answers_each_user_as_themselves(store, tmp_path):
    served = open_users(str(store.path), {"serve.loaded": 2}, None)
    with serve_in_thread(served) as client, ThreadPoolExecutor(8) as pool:

        def ask(model):
            messages = [{"role": "user", "content": "tea?"}]
            reply = client.chat.completions.create(
                model=model, messages=messages, temperature=0, max_tokens=1
            )
            return reply.choices[0].message.content

        assert list(pool.map(ask, [*NAMES] * 3)) == [*NAMES.values()] * 3 and len(served.loaded) == 2
        assert ask(str(store.path)) not in NAMES.values() and ask("Ann ") == "N"
        add_history(store.path, table(tmp_path / "new.jsonl", {"-": "K"}), replace=True)
        assert ask("-") == "K"
        store.delete("-")
        for name in ("-", "ANN", "../users"):
            with pytest.raises(openai.NotFoundError):
                ask(name)
        assert not served.loaded and not served.engine.template.encode.cache_info().currsize


def test_the_evaluation_of_a_file(store, tmp_path, capsys):
    queries = table(tmp_path / "queries.jsonl", {"Ann": "N", "stranger": "N"}, ["tea? tea"])
    main(["personalize", "eval", str(store.path), str(queries), "--out", str(tmp_path / "replies")])
    printed = capsys.readouterr()
    assert all(name in printed.out for name in WAYS) and "'stranger' is not in the store" in printed.err
    assert len(json.loads((tmp_path / "replies/retrieval+adapter.json").read_text())["golds"]) == 2
    seen = table(tmp_path / "seen.jsonl", {"Ann": "N"})
    assert "are in their history" in refusal(capsys, "personalize", "eval", store.path, seen)
    seen.write_text('{"id": 1, "user": "Ann", "input": "tea?", "output": "N", "date": 2024}')
    assert "are in their history" in refusal(capsys, "personalize", "eval", store.path, seen)
    assert "there are no queries" in refusal(capsys, "personalize", "eval", store.path)


@pytest.mark.slow
def test_adapters_beat_prompts_on_conflicting_preferences(tmp_path):
    changes = {
        "model.name": "tiny",
        "model.top_layers": None,
        "profile.items": 0,
        "shared.epochs": 6,
        "data.generated": 12,
    }
    personalize("mailboxes", changes | {"user": {"epochs": 20, "learning_rate": 0.005}}, out=tmp_path)
    ways = evaluate_users(tmp_path, changes={"profile.reply_tokens": 2}).ways
    prompted = max(way.scores["accuracy"] for name, way in ways.items() if "adapter" not in name)
    assert ways["adapter"].scores["accuracy"] > prompted + 0.3 and ways["adapter"].lead_interval[0] > 0


def test_plain_text_with_no_others_and_a_profile_from_an_endpoint(changes, tmp_path):
    (posts := tmp_path / "posts.csv").write_text("author,text\nu,I like tea\nu,I like jam\n")
    with endpoint(lambda *_: "Likes\nthings.") as (url, requests):
        own = {"data.users": posts, "data.others": None, "profile.model": "m", "profile.base_url": url}
        own["profile.temperature"] = 0.25
        store = personalize("oppu", changes | own, out=tmp_path / "store")
    assert store.find("u").profile == "Likes things." and store.users()[0].adapter
    assert not (store.path / "model").exists() and "0.25" in repr(requests)


def test_faulty_commands(store, changes, tmp_path, capsys):
    users, out = table(tmp_path / "one.jsonl", {"Ann": "N"}), ("--out", tmp_path / "out")
    for arguments, said in [
        (("personalize", "train", "oppu", *out), "--users FILE"),
        (("personalize", "train", "oppu", "--users", users, "--others", users, *out), "among the others"),
        (("personalize", "train", "oppu", "--users", users, "--out", store.path), "add --resume"),
        (("personalize", "train", "lake"), "is for `saltus train`"),
        (("personalize", "train", "opu"), "did you mean 'oppu'"),
        (("personalize", "add", store.path, changes["data.others"]), "among the others"),
        (("personalize", "list", tmp_path), "is no store"),
        (("personalize", "add", store.path, users, "--set", "model.lora_rank=2"), "cannot be set"),
        (("eval", store.path), "is for `saltus personalize train`"),
    ]:
        assert said in refusal(capsys, *arguments)
    (store.folder("Ann") / "user.json").write_text('{"format": 2}')
    assert "newer Saltus" in refusal(capsys, "personalize", "list", store.path)
    store.delete("Ann")
    assert len(store.users()) == len(NAMES) - 1 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "pattern", ["store.json", "others.json", "users/*/user.json", "users/*/*/trained.json"]
)
def test_each_file_has_format_1_and_a_newer_one_is_refused(pattern, store, changes):
    for file in store.path.glob(pattern):
        assert json.loads(file.read_text())["format"] == 1
        file.write_text('{"format": 2}')
    before = contents(store.path)
    with pytest.raises(SaltusError, match="newer Saltus"):
        personalize("oppu", changes, out=store.path, resume=True)
    assert contents(store.path) == before


def test_a_damaged_store_and_a_full_disk(store, tmp_path, capsys, monkeypatch):
    def full(*given):
        raise SafetensorError("No space left on device")

    queries = table(tmp_path / "queries.jsonl", {"Ann": "N"}, ["no"])
    export = ("export", store.path, "Ann", "--out", tmp_path / "out")
    monkeypatch.setattr("saltus.adapt.users.store.save_file", full)
    assert "No space left" in refusal(capsys, "personalize", *export)
    (store.path / "shared/adapter_model.safetensors").write_text("cut")
    assert "shared is damaged" in refusal(capsys, "personalize", *export)
    (store.folder("Ann") / "adapter/adapter_model.safetensors").write_text("cut")
    for command in (export, ("eval", store.path, queries)):
        assert re.search("ann-.*adapter.*damaged", refusal(capsys, "personalize", *command))
    (store.path / "store.json").write_text('{"format": 1, "task": "label"}')
    assert "did you mean 'labels'" in refusal(capsys, "personalize", "eval", store.path, queries)
    assert not (tmp_path / "out").exists()


def test_a_strangers_store_is_not_unpickled(store, tmp_path, capsys):
    file = store.path / "model/model.safetensors"
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()
    queries = table(tmp_path / "queries.jsonl", {"Ann": "N"}, ["no"])
    for command in ("add", "eval"):
        assert "pickle" in refusal(capsys, "personalize", command, store.path, queries)


def test_a_store_sends_no_key_that_the_user_did_not_name(store, tmp_path, capsys, monkeypatch):
    new, recipe = table(tmp_path / "new.jsonl", {"Bo": "N"}), store.path / "recipe.toml"
    monkeypatch.setenv("SOME_KEY", "made-up-key")
    with endpoint(lambda *_: "Kind.") as (url, requests):
        tables = tomllib.loads(recipe.read_text())
        tables["profile"] |= {"model": "m", "base_url": url, "key_variable": "SOME_KEY"}
        recipe.write_text(tomli_w.dumps(tables))
        for command, last in [("add", new), ("eval", new), ("train", "--resume")]:
            assert "sets profile.key_variable" in refusal(capsys, "personalize", command, store.path, last)
        assert not requests
        assert add_history(store.path, new, {"profile.key_variable": "SOME_KEY"}) == ["Bo"] and requests


def test_a_store_sends_text_only_to_a_remote_server_that_the_user_named(store, tmp_path, capsys):
    new, recipe = table(tmp_path / "new.jsonl", {"Bo": "N"}), store.path / "recipe.toml"
    with endpoint(lambda *_: "Kind.") as (url, requests):
        remote = url.replace("127.0.0.1", "0.0.0.0")  # No loopback address, yet it reaches this server.
        tables = tomllib.loads(recipe.read_text())
        tables["profile"] |= {"model": "m", "base_url": remote}
        recipe.write_text(tomli_w.dumps(tables))
        for command, last in [("add", new), ("eval", new), ("train", "--resume")]:
            assert "sets profile.base_url" in refusal(capsys, "personalize", command, store.path, last)
        assert not requests
        assert add_history(store.path, new, {"profile.base_url": url}) == ["Bo"] and requests


def test_resuming_on_another_day_keeps_the_date(store, changes):
    recipe = store.path / "recipe.toml"
    recipe.write_text(re.sub("(?m)^date = .*", 'date = "2020-02-02"', recipe.read_text()))
    assert (
        str(personalize("oppu", changes, out=store.path, resume=True).recipe({}).model.date) == "2020-02-02"
    )


def test_resuming_does_not_bring_dropped_history_back(store, tmp_path, caplog):
    add_history(store.path, table(tmp_path / "new.jsonl", {"Ann": "K"}, ["no"]), replace=True)
    assert len(personalize(store.path, resume=True).find("Ann").history) == 1
    assert "more rows of 1 stored users" in caplog.text


def test_replacing_a_history_by_itself_keeps_the_profile(store, changes):
    before = contents(store.path)
    assert add_history(store.path, changes["data.users"], replace=True) == []
    assert contents(store.path) == before


def test_added_rows_are_learned_and_not_held_out(changes, tmp_path):
    own = {"data.users": table(tmp_path / "u.jsonl", {"u": "Y"}), "data.others": None, "data.held_out": 0.4}
    store = personalize("oppu", changes | own | {"user.epochs": 1}, out=tmp_path / "store")
    assert add_history(store.path, table(tmp_path / "u.jsonl", {"u": "Y"}, WORDS[:4])) == ["u"]
    assert (len(store.find("u").history), len(store.find("u").queries)) == (3, 1)


def test_a_client_that_leaves_does_not_save_a_deleted_user(store, monkeypatch):
    served, forgotten = open_users(str(store.path), {}, None), []
    monkeypatch.setattr(served.engine, "clear_caches", lambda: forgotten.append(1))

    def find(name):
        return served.find(Chat(model=name, messages=[{"role": "user", "content": "tea?"}]))

    async def work():
        await find("Ann")
        forgotten.clear()
        store.mark("Ann", deleted=True)  # The first half of a deletion.
        leaving = asyncio.create_task(find("ann"))
        await asyncio.sleep(0)
        leaving.cancel()
        with pytest.raises(ApiError):
            await find("Ann")

    served.engine.run(work())
    assert forgotten and not served.loaded


def test_a_user_cannot_have_the_served_name(store, monkeypatch, capsys):
    monkeypatch.chdir(store.path.parent)
    store.path.rename("Ann")
    assert "both the store and a user" in refusal(capsys, "serve", "Ann", "--port", 0)


def test_an_item_that_is_too_long_names_its_user(changes, tmp_path):
    long = table(tmp_path / "long.jsonl", {"Bo": "N"}, ["z" * 400])
    own = {"data.users": long, "data.others": None, "profile.items": 0, "engine.cache_tokens": 256}
    with pytest.raises(SaltusError, match="in the history of 'Bo'"):
        personalize("oppu", changes | own, out=tmp_path / "store")


def test_a_strangers_store_imports_no_prompt_format(store, tmp_path, capsys):
    (planted := tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    recipe = store.path / "recipe.toml"
    recipe.write_text(recipe.read_text().replace('format = "oppu"', f'format = "{planted}:Prompter"'))
    with pytest.raises(SaltusError, match="unknown prompt format"):
        open_users(str(store.path), {}, None)
    assert not (tmp_path / "ran").exists()
