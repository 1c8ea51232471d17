"""`saltus personalize train` and `add`."""

import gc
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from saltus import files
from saltus.adapt import pairs
from saltus.adapt.fitting import descend, fit, plan_run, running
from saltus.adapt.recipe import check_trust
from saltus.adapt.users import ids, intake
from saltus.adapt.users.generated import generated_users
from saltus.adapt.users.profiles import Profiler
from saltus.adapt.users.prompts import Prompter
from saltus.adapt.users.reading import Found, read_users
from saltus.adapt.users.recipe import READING, UsersRecipe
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
from saltus.arguments import by_key, several
from saltus.engine import Engine, tiny
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.seeds import derive, wide
from saltus.train.checkpoints import writing
from saltus.train.display import Display
from saltus.train.folder import RunFolder
from saltus.train.interrupts import Interrupts

PROFILE_HEADING_TOKENS = 20
"""At most, for the words that go around a profile in a prompt."""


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
    resuming = resume and folder.recipe.exists()
    # One from a newer Saltus is refused here, before anything is written.
    old = UserStore(folder.path) if resume and is_store(folder.path) else None
    relearns = bool(old and old.shares_deleted())
    has_shared = (folder.path / MODEL).is_dir() and not relearns
    (users, task), others = _people(settings, old, resuming, needs_others=not has_shared)
    with running(folder, settings, resume), Display(progress) as display:
        if old:
            old = UserStore(folder.path)  # Only now can nobody else change it.
            old.finish_deleting()
            task, case_sensitive = old.card.task, settings.data.case_sensitive
            users = intake.not_yet_stored(old, intake.without_deleted(old, users, case_sensitive))
            _refuse_ids(old, users, case_sensitive)
            others = [other for other in others if not old.knows(other.id)]  # Deleted, or restored as users.
        display.say(f"Training in {folder.path}, for the task {task}")
        profiler, data = Profiler(settings), settings.data
        if not has_shared and (data.others or data.generated or tiny.tiny_shape(settings.model.name)):
            _rehearse(settings, profiler, users, others, task)
            gc.collect()  # An engine has cycles, and the next needs its memory.
            if old and relearns:
                display.say("Training the shared adapter and each user's anew, without the deleted others")
                old.remove_weights(others)
                folder.begin(settings, 0)
            _train_shared(settings, profiler, others, task, folder, display)
            gc.collect()
        elif not has_shared:
            display.say("There are no other users to learn the task from, so there is no shared adapter.")
        engine = load_engine(folder.path, settings, deterministic=True)
        _check_lengths(engine, settings, task, users)
        if not old:
            _try_profile(settings, profiler, users)
            files.write_json(folder.path / CARD, Card(task=task).model_dump())
        store = UserStore(folder.path)
        for user in users:
            store.write(user)
        _train_users(store, engine, settings, profiler, list(store.all()), display)
    return store


def add_history(
    store: str | Path,
    file: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    replace: bool = False,
    restore: Iterable[str] = (),
    progress: bool = False,
) -> list[str]:
    """Add a file's rows to its users' histories, or `replace` those. Gives those who were trained anew.

    Deleted users are left out, except those named in `restore`.
    """
    opened = UserStore(store)
    changes = {
        "data.held_out": 0,
        **(by_key(changes, "changes")),
    }  # Or the newest rows would never be learned.
    may_change = (*READING, "data.held_out", "profile.base_url", "profile.key_variable")
    settings = opened.recipe(changes, may_change)
    check_trust(settings, opened.path, changes)
    data, restored = settings.data.model_copy(update={"task": opened.card.task}), several(restore, "restore")
    with opened.held(), Display(progress) as display:
        users, _ = read_users(Path(file), data, opened.spelling)
        for name in set(restored) - {user.id for user in users}:
            raise SaltusError(f"{file} has no rows of {name!r} to restore")
        users = intake.without_deleted(opened, users, data.case_sensitive, restored)
        _refuse_ids(opened, users, data.case_sensitive)
        engine = load_engine(opened.path, settings, deterministic=True)
        users = intake.merged(opened, users, replace)
        changed = [user for user in users if user != opened.find(user.id)]
        _check_lengths(engine, settings, opened.card.task, changed)
        for user in changed:
            if user.id in restored:
                opened.mark(user.id, deleted=False)
            opened.write(user)
        return _train_users(opened, engine, settings, Profiler(settings), users, display)


def _people(
    settings: UsersRecipe, old: UserStore | None, resuming: bool, needs_others: bool
) -> tuple[Found, list[User]]:
    data = settings.data
    if data.generated and (data.users or data.others):
        raise SaltusError("this recipe makes up its users; for your own, use the recipe oppu")
    if data.generated:
        users, others = (generated_users(data.generated, name, settings.seed) for name in ("user", "other"))
        return Found(users, "labels"), others * needs_others
    if not data.users:
        raise SaltusError("say whose history to train on: --users FILE")
    spelling = old.spelling if old else ids.tidy
    found, others = read_users(data.users, data, spelling, resuming), []
    if data.others and needs_others:
        theirs = data.model_copy(update={"task": found.task, "held_out": 0})
        others = read_users(data.others, theirs, spelling, resuming).users
    for name in {user.id for user in others} & {user.id for user in found.users}:
        raise SaltusError(
            f"{name!r} is among the others too, whose data goes into the shared adapter; "
            f"take them out of {data.others}"
        )
    if not (resuming or data.case_sensitive):
        ids.refuse_look_alikes(user.id for user in (*found.users, *others))
    # People agree on a label or a rating by chance, but not on a text.
    return found, intake.without_copies(others, found.users) if TASKS[found.task].kind == "text" else others


def _refuse_ids(store: UserStore, users: Sequence[User], case_sensitive: bool) -> None:
    new = [user for user in users if not store.folder(user.id).is_dir()]
    refuse_others(store.path, new, case_sensitive)
    if new and not case_sensitive:
        ids.refuse_look_alikes((user.id for user in new), store.ids())


def _rehearse(
    settings: UsersRecipe, profiler: Profiler, users: list[User], others: list[User], task: str
) -> None:
    """Set up the users' stage on the model as it is, so that its faults do not wait for the shared stage."""
    engine = Engine.load(settings.model, settings.engine, tiny_tokenizer=lambda: _tiny_tokenizer(others))
    _check_lengths(engine, settings, task, users)
    _try_profile(settings, profiler, users)


def _try_profile(settings: UsersRecipe, profiler: Profiler, users: list[User]) -> None:
    """Write the first profile that is needed, in place, to find out whether any can be."""
    if (i := next((i for i, user in enumerate(users) if user.history), None)) is not None:
        users[i] = profiler.fill([users[i]], settings.profile.items)[0]


def _check_lengths(engine: Engine, settings: UsersRecipe, task: str, users: Sequence[User]) -> None:
    """Every example and query must fit in the context, with room for a profile that is not written yet."""
    room = settings.profile.reply_tokens + PROFILE_HEADING_TOKENS if settings.profile.items else 0
    for user in users:
        prompter = Prompter(
            user.model_copy(update={"profile": None}), TASKS[task], settings.prompt, engine.template
        )
        with _naming(user):
            for prompt, answer in prompter.examples(settings.seed):
                pairs.prompt_of(engine, prompt, room + len(engine.template.encode_reply(answer)))
            for query in user.queries:
                prompt = prompter.ask(query.input, settings.prompt.retrieved, profile=False)
                pairs.prompt_of(engine, prompt, room + settings.eval.reply_tokens)


@contextmanager
def _naming(user: User) -> Iterator[None]:
    try:
        yield
    except SaltusError as fault:
        raise SaltusError(
            f"in the history of {user.id!r}, {fault} (`saltus personalize add --replace` replaces a stored "
            "history), or make room with prompt.retrieved, prompt.field_tokens or profile.items"
        ) from None


def _tiny_tokenizer(others: Sequence[User]) -> Any:
    items = (item for other in others for item in other.history + other.queries)
    return tiny.tiny_tokenizer(text for item in items for text in (item.input, item.output))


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
    engine = Engine.load(
        settings.model.model_copy(update={"adapter": "lora", **whole}),
        settings.engine,
        seed=derive(settings.seed, "shared"),
        tiny_tokenizer=lambda: _tiny_tokenizer(others),
    )
    if any(other.history or other.queries for other in others):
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
    waiting = []
    for user in (user for user in users if not (user.history and store.listed(user).adapter)):
        if (trainable := user.trainable()) != user:
            count = len(user.history) - len(trainable.history)
            display.say(f"Leaving out {count} stored rows of {user.id!r} that repeat held-out queries.")
            store.write(trainable)
        if trainable.history:
            waiting.append(trainable)
        else:
            files.remove(store.folder(user.id) / ADAPTER)
    fresh = {name: weight.detach().clone() for name, weight in engine.parameters.items()}
    display.stage("users", 0, len(waiting))
    with Interrupts():
        for done, user in enumerate(waiting, start=1):
            store.write(user := profiler.fill([user], settings.profile.items)[0])
            began = time.monotonic()
            engine.take(fresh)
            prompter = Prompter(user, TASKS[store.card.task], settings.prompt, engine.template)
            with _naming(user):
                calls = [pairs.call_of(engine, *example) for example in prompter.examples(settings.seed)]
            loss = descend(
                engine.parameters, pairs.imitation("user", engine, calls, settings.user, settings.seed)
            )
            trained = Trained(history=digest_of(user), seconds=time.monotonic() - began)
            with writing(path := store.folder(user.id) / ADAPTER), files.atomic(path) as scratch:
                engine.save_weights(scratch)
                files.write_json(scratch / TRAINED, trained.model_dump())
            display.advance("users", f"{len(calls)} items  loss {loss:.3g}", done, len(waiting))
    return [user.id for user in waiting]
