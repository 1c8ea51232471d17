"""`saltus personalize train` and `add`."""

import gc
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from saltus import files
from saltus.adapt import pairs
from saltus.adapt.fitting import descend, fit, plan_run, running
from saltus.adapt.recipe import check_trust
from saltus.adapt.users.generated import generated_users
from saltus.adapt.users.profiles import Profiler
from saltus.adapt.users.prompts import Prompter
from saltus.adapt.users.reading import Found, read_users
from saltus.adapt.users.recipe import UsersRecipe
from saltus.adapt.users.records import User
from saltus.adapt.users.store import (
    ADAPTER,
    CARD,
    MODEL,
    SHARED,
    TRAINED,
    Card,
    Trained,
    UserStore,
    digest_of,
    is_store,
    load_engine,
    note_others,
    refuse_others,
)
from saltus.adapt.users.tasks import TASKS
from saltus.arguments import by_key
from saltus.engine import Engine, tiny
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.seeds import derive, wide
from saltus.train.checkpoints import writing
from saltus.train.display import Display
from saltus.train.folder import RunFolder
from saltus.train.interrupts import Interrupts

log = logging.getLogger("saltus")


def personalize(
    recipe: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = False,
) -> UserStore:
    """Train a shared adapter, and then one for each user. The arguments are those of `saltus.train.train`."""
    settings, folder = plan_run(UsersRecipe, recipe, changes, out, resume)
    if settings.prompt.retrieved:
        require("search", "bm25s")
    has_shared = (folder.path / MODEL).is_dir()
    (users, task), others = _people(settings, needs_others=not has_shared)
    if resume and is_store(folder.path):
        UserStore(folder.path)  # One from a newer Saltus is refused before anything is written.
    refuse_others(folder.path, users if resume else ())
    with running(folder, settings, resume), Display(progress) as display:
        display.say(f"Training in {folder.path}, for the task {task}")
        profiler = Profiler(settings)
        if others or (tiny.tiny_shape(settings.model.name) and not has_shared):
            _train_shared(settings, profiler, others, task, folder, display)
            gc.collect()  # An engine has cycles, and the next needs its memory.
        elif not has_shared:
            display.say("There are no other users to learn the task from, so there is no shared adapter.")
        engine = load_engine(folder.path, settings, deterministic=True)
        if not is_store(folder.path):
            files.write_json(folder.path / CARD, Card(task=task).model_dump())
        store = UserStore(folder.path)
        if gone := sum(store.was_deleted(user.id) for user in users):
            log.warning("leaving out %d deleted users; `saltus personalize add` takes one back", gone)
        _take_in_missing(store, [user for user in users if not store.was_deleted(user.id)])
        _train_users(store, engine, settings, profiler, list(store.all()), display)
    return store


def add_history(
    store: str | Path,
    file: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    replace: bool = False,
    progress: bool = False,
) -> list[str]:
    """Add a file's rows to its users' histories, or `replace` those. Gives those who were trained anew."""
    opened = UserStore(store)
    changes = {
        "data.held_out": 0,
        **(by_key(changes, "changes")),
    }  # Or the newest rows would never be learned.
    may_change = ("data.day_first", "data.held_out", "profile.base_url", "profile.key_variable")
    settings = opened.recipe(changes, may_change)
    check_trust(settings, opened.path, changes)
    users, _ = read_users(Path(file), settings.data.model_copy(update={"task": opened.card.task}))
    refuse_others(opened.path, users)
    with opened.held(), Display(progress) as display:
        engine = load_engine(opened.path, settings, deterministic=True)
        for user in (user for user in users if opened.was_deleted(user.id)):
            log.warning("%r was deleted, and this file brings them back", user.id)
        stored = [_take_in(opened, user, replace) for user in users]
        return _train_users(opened, engine, settings, Profiler(settings), stored, display)


def _people(settings: UsersRecipe, needs_others: bool) -> tuple[Found, list[User]]:
    data = settings.data
    if data.generated and (data.users or data.others):
        raise SaltusError("this recipe makes up its users; for your own, use the recipe oppu")
    if data.generated:
        users, others = (generated_users(data.generated, name, settings.seed) for name in ("user", "other"))
        return Found(users, "labels"), others * needs_others
    if not data.users:
        raise SaltusError("say whose history to train on: --users FILE")
    found = read_users(data.users, data)
    if not (data.others and needs_others):
        return found, []
    others, _ = read_users(data.others, data.model_copy(update={"task": found.task, "held_out": 0}))
    for name in {user.id for user in others} & {user.id for user in found.users}:
        raise SaltusError(
            f"{name!r} is among the others too, and could never be deleted from the shared adapter; "
            f"take them out of {data.others}"
        )
    return found, others


def _take_in_missing(store: UserStore, users: Sequence[User]) -> None:
    """A stored history stands, since the file may have rows that were dropped from it on purpose."""
    differing = 0
    for user in users:
        if old := store.find(user.id):
            differing += old.with_more(user) != old
        else:
            store.write(user)
    if differing:
        log.warning("leaving out more rows of %d stored users; `personalize add` reads them", differing)


def _take_in(store: UserStore, user: User, replace: bool) -> User:
    old = store.find(user.id)
    new = old.with_more(user) if old and not replace else user
    if old and new.history == old.history:  # It is not trained anew, so nothing would write another.
        new = new.model_copy(update={"profile": old.profile})
    if new != old:
        store.mark(user.id, deleted=False)
        store.write(new)
    return new


def _train_shared(
    settings: UsersRecipe,
    profiler: Profiler,
    others: list[User],
    task: str,
    folder: RunFolder,
    display: Display,
) -> None:
    """A LoRA, which is then merged. The tiny model takes its words from the others, and trains whole."""
    whole = {"lora_rank": 0, "top_layers": None} if tiny.tiny_shape(settings.model.name) else {}
    texts = (text for u in others for i in u.history + u.queries for text in (i.input, i.output))
    engine = Engine.load(
        settings.model.model_copy(update={"adapter": "lora", **whole}),
        settings.engine,
        seed=derive(settings.seed, "shared"),
        tiny_tokenizer=lambda: tiny.tiny_tokenizer(texts),
    )
    if others:
        display.say(f"Preparing {len(others)} other users")
        digest, has_queries = f"{wide(others):x}", any(user.queries for user in others)
        calls = [
            pairs.call_of(engine, *example)
            for user in profiler.fill(others, settings.profile.items)
            for example in Prompter(user, TASKS[task], settings.prompt, engine.template).examples(
                settings.seed, has_queries
            )
        ]
        phase = pairs.imitation("shared", engine, calls, settings.shared, settings.seed)
        fit(engine.parameters, [phase], settings, folder, display, digest)
    with writing(folder.path):
        note_others(folder.path, others)
        if engine.has_adapter:
            with files.atomic(folder.path / SHARED) as scratch:
                engine.save(scratch)
        with files.atomic(folder.path / MODEL) as scratch:
            engine.save_merged(scratch)
    files.remove(folder.checkpoints.folder)


def _train_users(
    store: UserStore,
    engine: Engine,
    settings: UsersRecipe,
    profiler: Profiler,
    users: Sequence[User],
    display: Display,
) -> list[str]:
    """Each starts from the same new adapter and an empty cache, so none leaves a trace in another's."""
    for user in (user for user in users if not user.history):
        files.remove(store.folder(user.id) / ADAPTER)
    waiting = [user for user in users if user.history and not store.listed(user).adapter]
    fresh = {name: weight.detach().clone() for name, weight in engine.parameters.items()}
    display.stage("users", 0, len(waiting))
    with Interrupts():
        for done, user in enumerate(waiting, start=1):
            store.write(user := profiler.fill([user], settings.profile.items)[0])
            began = time.monotonic()
            engine.take(fresh)
            prompter = Prompter(user, TASKS[store.card.task], settings.prompt, engine.template)
            try:
                calls = [pairs.call_of(engine, *example) for example in prompter.examples(settings.seed)]
            except SaltusError as fault:
                raise SaltusError(
                    f"in the history of {user.id!r}, {fault}. Then use `saltus personalize add --replace`, "
                    "or make a new store with a lower prompt.field_tokens"
                ) from None
            loss = descend(
                engine.parameters, pairs.imitation("user", engine, calls, settings.user, settings.seed)
            )
            trained = Trained(history=digest_of(user), seconds=time.monotonic() - began)
            with writing(path := store.folder(user.id) / ADAPTER), files.atomic(path) as scratch:
                engine.save_weights(scratch)
                files.write_json(scratch / TRAINED, trained.model_dump())
            display.advance("users", f"{len(calls)} items  loss {loss:.3g}", done, len(waiting))
    return [user.id for user in waiting]
