"""Deleting deletes, held-out rows stay held out, and a faulty recipe trains nothing."""

import json
import shutil
from random import Random

import pytest
from support.models import save_random_model
from support.runs import contents, refusal

from saltus import SaltusError, files
from saltus.adapt import UserStore, add_history, evaluate_users, personalize
from saltus.adapt.users import training
from saltus.adapt.users.records import Item, User
from saltus.adapt.users.serving import open_users
from saltus.cli import main
from saltus.serve.protocol import ApiError, Chat

QUICK = {"model.top_layers": 1, "profile.items": 0, "user.epochs": 1, "eval.reply_tokens": 1}
SPELLINGS = [str, "{} ".format, "\xa0{}".format, "{}\u200b".format, str.upper, str.title]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_of(user, numbers, /, **more):
    return [
        {"user": user, "input": f"{user} note {i}.", "output": "red", "date": f"2024-03-{10 + i}", **more}
        for i in numbers
    ]


def text_of(folder):
    return b"".join(name.encode() + data for name, data in contents(folder).items()).lower()


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarantees")
    return QUICK | {
        "model.name": save_random_model(folder / "base"),
        "data.users": write(folder / "users.jsonl", rows_of("annika", range(5)) + rows_of("bobby", range(5))),
        "data.others": write(folder / "others.jsonl", rows_of("olga", range(2)) + rows_of("otto", range(2))),
        "data.held_out": 0.4,
    }


@pytest.fixture(scope="module")
def trained(changes, tmp_path_factory):
    return personalize("oppu", changes, out=tmp_path_factory.mktemp("parent") / "store").path


@pytest.fixture
def store(trained, tmp_path):
    return UserStore(shutil.copytree(trained, tmp_path / "store"))


@pytest.fixture
def learned(monkeypatch):
    """The prompts that are trained on. No weight moves."""
    prompts = []

    def imitation(name, engine, calls, *rest):
        prompts.extend(" ".join(engine.template.decode(call.prompt).lower().split()) for call in calls)

    monkeypatch.setattr(training.pairs, "imitation", imitation)
    monkeypatch.setattr(training, "run_phase", lambda *_: 0.0)
    return prompts


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_done_a_deleted_user_leaves_nothing_unnamed(seed, store, learned, tmp_path, caplog):
    draw, names, gone = Random(seed), ["annika", "bobby", "carmen"], set()
    two_people = seed % 2 == 1
    for step in range(10):
        name, action = draw.choice(names), draw.choice(["add", "add", "add", "delete", "delete", "resume"])
        learned.clear()
        if action == "add":
            rows = rows_of(name, [5 + step], user=draw.choice(SPELLINGS)(name))
            keys = {"data.case_sensitive": two_people}
            try:
                add_history(store.path, write(tmp_path / "new.jsonl", rows), keys, replace=step % 3 == 0)
            except SaltusError as error:
                assert "look alike" in str(error) and not two_people
            if two_people and rows[0]["user"] in (name.upper(), name.title()):
                gone.discard(name)  # By the user's word, somebody else.
        elif action == "resume":
            personalize(store.path, resume=True)
        elif spellings := [user.id for user in UserStore(store.path).users() if user.id.lower() == name]:
            caplog.clear()
            store.delete(draw.choice(SPELLINGS[:4])(spellings.pop()))
            assert all(f"delete {store.path} {other}" in caplog.text for other in spellings)
            for other in spellings:
                store.delete(other)
            gone.add(name)
        everything = text_of(store.path) + " ".join(learned).encode()
        assert not [name for name in gone if name.encode() in everything]
    assert gone or two_people


@pytest.mark.integration
@pytest.mark.parametrize("seed", range(4))
def test_however_rows_come_again_no_query_is_trained_on(seed, store, learned, tmp_path):
    draw, queries = Random(seed), set(store.find("annika").queries)
    assert [query.input for query in store.find("annika").queries] == ["annika note 3.", "annika note 4."]
    for step in range(5):
        rows = rows_of("annika", [*draw.sample(range(5 + step), 4), 5 + step])
        for row in rows:
            row["input"] = draw.choice([str, str.upper, lambda text: text.replace(" ", "  ")])(row["input"])
            row |= draw.choice([{}, {"date": None}, {"date": 2025}, {"id": step}, {"output": "blue"}])
            row["split"] = draw.choice(["train"] * 5 + ["test"])
        learned.clear()
        keys, file = {"data.held_out": draw.choice([0, 0.4])}, write(tmp_path / "new.jsonl", rows)
        add_history(store.path, file, keys, replace=draw.random() < 0.3)
        user = store.find("annika")
        assert queries <= (queries := set(user.queries))
        seen = " ".join([*learned, *(" ".join(item.input.lower().split()) for item in user.history)])
        assert not [query for query in queries if " ".join(query.input.lower().split()) in seen]


def test_the_same_rows_without_dates_add_nothing(store, tmp_path):
    before, again = contents(store.path), rows_of("annika", range(5), date=None, id="x")
    assert add_history(store.path, write(tmp_path / "again.jsonl", again)) == []
    assert contents(store.path) == before


def test_an_older_store_that_trained_on_queries_is_not_scored_on_them(store, learned, tmp_path, caplog):
    user = store.find("annika")
    user = user.with_history((*user.history, Item(input=user.queries[0].input, output="red")))
    store.write(user)
    record = store.folder("annika") / "adapter/trained.json"
    files.write_json(record, {"format": 1, "history": training.digest_of(user), "seconds": 1.0})
    assert evaluate_users(store.path, changes={"profile.reply_tokens": 1}).queries == 3
    assert "1 stored queries that repeat history" in caplog.text
    add_history(store.path, write(tmp_path / "new.jsonl", rows_of("annika", [7])))
    assert len(learned) == 4 and "note 3" not in " ".join(learned)


def test_the_others_copies_of_held_out_text_are_not_learned(changes, learned, tmp_path, monkeypatch):
    others = [*rows_of("annika", [4], user="olga"), *rows_of("olga", [1])]
    own = {"data.others": write(tmp_path / "others.jsonl", others), "data.task": "text"}
    monkeypatch.setattr(training, "fit", lambda *_: None)
    personalize("oppu", changes | own, out=tmp_path / "store")
    assert "olga note 1" in " ".join(learned) and "annika note 4" not in " ".join(learned)


@pytest.mark.integration
def test_deleting_one_of_the_others_says_how_and_that_removes_them(store, changes, tmp_path, capsys):
    served = open_users(str(store.path), {}, None)
    add_history(store.path, write(tmp_path / "new.jsonl", rows_of("carmen", [1])))
    store.delete("bobby")
    assert "has an id like 'OLGA'" in refusal(capsys, "personalize", "delete", store.path, "OLGA")
    said = refusal(capsys, "personalize", "delete", store.path, "olga")
    assert f"remains in {store.path / 'model'}" in said
    main(said.rpartition("run: saltus ")[2].split())
    never = {"data.others": write(tmp_path / "others.jsonl", rows_of("otto", range(2)))}
    clean, ours = (
        contents(personalize("oppu", changes | never, out=tmp_path / "clean").path),
        contents(store.path),
    )
    weights = [name for name in clean if name.endswith(".safetensors") and "bobby" not in name]
    assert len(weights) == 3 and all(ours[name] == clean[name] for name in weights)
    assert [(user.id, bool(user.adapter)) for user in UserStore(store.path).users()] == [
        ("annika", True),
        ("carmen", True),
    ]
    with pytest.raises(ApiError, match="restart the server"):
        served.engine.run(served.find(Chat(model="annika", messages=[{"role": "user", "content": "a"}])))


def test_an_older_stores_spellings_are_deleted_together_or_named(store, capsys):
    for name in ("annika ", "Annika", "ánnika."):
        store.write(User(id=name, history=(Item(output=f"by {name}!"),)))
    main(["personalize", "delete", str(store.path), "annika"])
    printed = capsys.readouterr()
    assert [user.id for user in UserStore(store.path).users()] == ["Annika", "bobby", "ánnika."]
    assert f"delete {store.path} 'ánnika.'" in printed.err
    assert f"saltus personalize delete {store.path} Annika" in printed.err and "users.jsonl" in printed.out
    assert "delete" in refusal(capsys, "personalize", "delete", store.path, "ANNIKA")


def test_a_deletion_that_was_killed_is_finished(store, learned):
    store.mark("annika", deleted=True)
    assert [user.id for user in personalize(store.path, resume=True).users()] == ["bobby"]
    assert b"annika" not in text_of(store.path)


def test_a_deleted_user_is_not_evaluated(store, tmp_path):
    store.delete("annika")
    queries = write(tmp_path / "queries.jsonl", rows_of("Annika", [8]) + rows_of("bobby", [8]))
    assert evaluate_users(store.path, queries, {"profile.reply_tokens": 1}).users == 1


def test_ids_that_look_alike_are_refused(store, changes, tmp_path):
    both = write(tmp_path / "both.jsonl", rows_of("zoë", [1]) + rows_of("ZOE\u0308", [2]))
    olga = write(tmp_path / "olga.jsonl", rows_of("Olga", [1]))
    for file in (both, olga):
        with pytest.raises(SaltusError, match=r"data\.case_sensitive"):
            personalize("oppu", changes | {"data.users": file}, out=tmp_path / "new")
        with pytest.raises(SaltusError, match=r"data\.case_sensitive"):
            add_history(store.path, file)


@pytest.mark.parametrize("has_others", [True, False])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ({"model.top_layers": 10}, "only 2 layers"),
        ({"profile.items": 1, "profile.model": "./missing"}, "missing"),
        ({"prompt.instruction": "z" * 9000}, "in the history of 'annika'"),
        ({"eval.reply_tokens": 9000}, "in the history of 'annika'"),
    ],
)
def test_a_faulty_recipe_trains_nothing(fault, said, has_others, changes, learned, tmp_path):
    own = changes | {"model.name": "tiny"} | ({} if has_others else {"data.others": None})
    with pytest.raises(SaltusError, match=said):
        personalize("oppu", own | fault, out=tmp_path)
    assert not learned and contents(tmp_path).keys() <= {".lock"}


def test_a_row_that_is_too_long_adds_nothing(store, tmp_path):
    rows = [*rows_of("annika", [7]), {"user": "carmen", "input": "a", "output": "z" * 9000, "date": 2024}]
    before = contents(store.path)
    with pytest.raises(SaltusError, match="in the history of 'carmen'"):
        add_history(store.path, write(tmp_path / "long.jsonl", rows))
    assert contents(store.path) == before
