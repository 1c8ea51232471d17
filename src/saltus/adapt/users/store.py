"""The user store: a folder with the shared model, and each user's history and adapter."""

import json
import logging
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from saltus import files
from saltus.adapt.recipe import read_recipe
from saltus.adapt.users.ids import folded, hashed, resembles, tidy
from saltus.adapt.users.recipe import UsersRecipe
from saltus.adapt.users.records import User
from saltus.adapt.users.tasks import TASKS
from saltus.engine import Engine
from saltus.errors import SaltusError, describe, unknown
from saltus.seeds import derive
from saltus.settings import Config, read_versioned
from saltus.train.checkpoints import writing
from saltus.train.folder import RunFolder

log = logging.getLogger("saltus")

MODEL, SHARED, OTHERS = "model", "shared", "others.json"
CARD, USER, ADAPTER, TRAINED = "store.json", "user.json", "adapter", "trained.json"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FORMAT = 1
_RESTORE = "restore it from a copy"
_RETRAIN = "remove it, and --resume trains it again"


class Card(Config):
    """The store's metadata, in `store.json`."""

    format: int = FORMAT
    task: str
    deleted: tuple[str, ...] = ()
    """The hashes of deleted ids, so that no file brings those users back."""
    deleted_folded: tuple[str, ...] = ()
    """The hashes of the same ids once case-folded, so that another spelling does not either."""


class _Others(Config):
    """The hashed ids of the people whom the shared adapter was trained on."""

    format: int = FORMAT
    hashes: frozenset[str]
    folded: frozenset[str] = frozenset()

    def has_look_alike(self, user: str) -> bool:
        key = hashed(folded(user))
        return key in self.folded or key in self.hashes


class _Saved(User):
    format: int = FORMAT


class Trained(Config):
    """The metadata beside a user's adapter."""

    format: int = FORMAT
    history: str
    """A digest of the history that the adapter was trained on."""
    seconds: float


class Listed(NamedTuple):
    """One row of `saltus personalize list`."""

    id: str
    items: int
    queries: int
    adapter: Path | None
    """The adapter's folder, or `None` until one has been trained on the present history."""
    seconds: float
    bytes: int


def is_store(path: Path) -> bool:
    return (path / CARD).is_file()


class UserStore:
    """The folder that `personalize` made. Of its methods, `users`, `delete` and `export` are public."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not is_store(self.path):
            raise SaltusError(f"{path} is no store of users; make one with `saltus personalize train`")
        self.card = read_versioned(self.path / CARD, Card, _RESTORE)
        if self.card.task not in TASKS:
            raise unknown(f"task in {self.path / CARD}:", self.card.task, TASKS)

    def users(self) -> list[Listed]:
        """Each user's id, counts and adapter, in the order of their ids."""
        return sorted(map(self.describe_user, self.all()))

    def delete(self, user: str) -> None:
        """Remove all that the store holds of a user, and keep any file from bringing them back.

        For one of the others it raises an error, which says how to get their data out of the shared model.
        """
        with self.locked():
            stored, others = self.ids(), _read_others(self.path)
            spellings = {user, tidy(user)} | {name for name in stored if tidy(name) == tidy(user)}
            as_user = [name for name in spellings if self.folder(name).is_dir()]
            as_other = [name for name in spellings if hashed(name) in others.hashes]
            for name in as_user + as_other:
                self.mark(name, deleted=True)
                files.remove(self.folder(name))
        path = shlex.quote(str(self.path))
        remains = [
            f"{name!r} is another user, whose data remains; if that is the same person, run: "
            f"saltus personalize delete {path} {shlex.quote(name)}"
            for name in stored
            if name not in spellings and resembles(name, user)
        ]
        if as_other:
            remains.append(
                f"{user!r} is among the others, so what the shared model learned from them remains in "
                f"{self.path / MODEL}, in any {self.path / SHARED}, and in every export. They are now marked "
                "as deleted; to train it and each user's adapter anew without them, run: "
                f"saltus personalize train {path} --resume"
            )
        elif others.has_look_alike(user):
            remains.append(
                f"one of the others has an id like {user!r}, and their data remains in the shared model; "
                "if that is the same person, delete them as data.others spells it"
            )
        if as_other or not as_user:
            raise SaltusError(
                "; ".join(remains if as_other else [self._unknown(user, not remains), *remains])
            )
        for text in remains:
            log.warning("%s", text)

    def copies_outside(self) -> list[str]:
        """Where a user's data may be, beyond the reach of `delete`."""
        recipe = self.recipe({})
        sources = [str(recipe.data.users)] if recipe.data.users else []
        sent = recipe.profile.base_url
        return [
            f"their rows in {' and '.join([*sources, 'any file given to `add` or `eval`'])}",
            "any folder written by their `export` or by `eval --out`, and any copy of the store",
            *([f"what {sent} has kept of the history that it wrote their profile from"] if sent else []),
        ]

    def export(self, user: str, out: str | Path) -> None:
        """Write a user's history, and an adapter that needs nothing from the store.

        A LoRA is concatenated with the shared one. Any other kind gets a copy of the merged model.
        """
        user = self.spelling(user)
        record = self.find(user)
        if not record:
            raise SaltusError(self._unknown(user))
        adapter = self.describe_user(record).adapter
        if not adapter:
            raise SaltusError(f"{user!r} has no adapter: no history, or a training that is not finished")
        if Path(out).exists():
            raise SaltusError(f"{out} exists; give --out a new folder")
        base, shared, merged = self.recipe({}).model.name, self.path / SHARED, self.path / MODEL
        with _reading(adapter, _RETRAIN):
            config, weights = json.loads((adapter / CONFIG).read_bytes()), load_file(adapter / WEIGHTS)
            concatenate = shared.is_dir() and config["peft_type"] == "LORA" and not config["use_dora"]
        if concatenate:  # Along the rank. The two have the same layers, rank and scale.
            with _reading(shared, _RESTORE):
                shared_weights = load_file(shared / WEIGHTS)
                weights = {
                    k: torch.cat([shared_weights[k], weight], int("lora_B" in k))
                    for k, weight in weights.items()
                }
                config |= {"r": 2 * config["r"], "lora_alpha": 2 * config["lora_alpha"]}
        with writing(Path(out)), files.atomic(Path(out)) as scratch:
            if merged.is_dir() and not concatenate:
                base = MODEL
                shutil.copytree(merged, scratch / MODEL)
            files.write_json(scratch / CONFIG, config | {"base_model_name_or_path": base})
            save_file(weights, scratch / WEIGHTS)
            shutil.copyfile(self.folder(user) / USER, scratch / USER)

    def recipe(self, changes: Mapping[str, Any], may_change: tuple[str, ...] = ()) -> UsersRecipe:
        """The store's recipe. `changes` may set `engine` keys, and those that start with `may_change`."""
        for key in (key for key in changes if not key.startswith(("engine.", *may_change))):
            allowed = ", ".join(("engine.", *may_change))
            raise SaltusError(f"{key} cannot be set here; only keys that start with {allowed}")
        return read_recipe(UsersRecipe, self.path, changes)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the store for writing, and clean up after any command that was killed."""
        with RunFolder(self.path).claim(resume=True):
            files.remove_partials(self.path)
            self.card = UserStore(self.path).card
            self.finish_deleting()
            yield

    def finish_deleting(self) -> None:
        """Remove the folders of deleted users, as a deletion may have been killed after marking one."""
        for folder in filter(self._is_marked, list(self.path.glob("users/*"))):
            files.remove(folder)

    def _is_marked(self, folder: Path) -> bool:
        return folder.name.rpartition("-")[2] in self.card.deleted

    def folder(self, user: str) -> Path:
        """A user's folder. The hash tells users apart on any file system, and the prefix is for people."""
        prefix = re.sub(r"[^a-z0-9]+", "_", user.lower())[:24]
        return self.path / "users" / f"{prefix}-{hashed(user)}"

    def _unknown(self, user: str, advise: bool = True) -> str:
        return f"{self.path} has no user {user!r}" + "; `saltus personalize list` names them" * advise

    def find(self, user: str) -> User | None:
        folder = self.folder(user)
        return self._read(folder) if (folder / USER).is_file() and not self._is_marked(folder) else None

    def all(self) -> Iterator[User]:
        return map(self._read, self._folders())

    def ids(self) -> list[str]:
        """The ids that can be read. One damaged file must not keep anybody else from being deleted."""
        readable = []
        for folder in self._folders():
            with suppress(SaltusError):
                readable.append(self._read(folder).id)
        return readable

    def _folders(self) -> list[Path]:
        folders = (file.parent for file in sorted(self.path.glob(f"users/[!.]*/{USER}")))
        return [folder for folder in folders if not self._is_marked(folder)]

    def _read(self, folder: Path) -> User:
        saved = read_versioned(folder / USER, _Saved, "delete that user, and add their history again")
        return User(id=saved.id, history=saved.history, queries=saved.queries, profile=saved.profile)

    def write(self, user: User) -> None:
        files.write_json(self.folder(user.id) / USER, _Saved(**dict(user)).model_dump(exclude_none=True))

    def was_deleted(self, user: str) -> bool:
        return hashed(user) in self.card.deleted

    def knows(self, user: str) -> bool:
        """Whether the store has, or has deleted, a user of exactly this spelling."""
        return self.was_deleted(user) or self.folder(user).is_dir()

    def spelling(self, user: str) -> str:
        """The id under which a file's rows of this user would be stored."""
        return user if self.knows(user) else tidy(user)

    def is_blocked(self, user: str, case_sensitive: bool) -> bool:
        """Whether an id in a file is that of a deleted user, or may be another spelling of one."""
        if self.knows(user) or case_sensitive:
            return self.was_deleted(user)
        usual = (folded(user), user.title(), user.upper())  # An older store has no folded hashes.
        return hashed(folded(user)) in self.card.deleted_folded or any(map(self.was_deleted, usual))

    def mark(self, user: str, deleted: bool) -> None:
        """Add a user to the list of deleted ids, or take them off it."""
        change = set.union if deleted else set.difference
        card = Card(
            task=self.card.task,
            deleted=tuple(sorted(change(set(self.card.deleted), {hashed(user)}))),
            deleted_folded=tuple(sorted(change(set(self.card.deleted_folded), {hashed(folded(user))}))),
        )
        if card != self.card:
            files.write_json(self.path / CARD, card.model_dump())
            self.card = card

    def trained_on_deleted(self) -> bool:
        """Whether the shared model was trained on somebody who has been deleted since."""
        return not _read_others(self.path).hashes.isdisjoint(self.card.deleted)

    def remove_weights(self, others: Sequence[User]) -> None:
        """Clear the store for retraining. The users' adapters go first, as they need the model."""
        for folder in (*self.path.glob(f"users/*/{ADAPTER}"), self.path / MODEL, self.path / SHARED):
            files.remove(folder)
        files.remove(RunFolder(self.path).checkpoints.folder)
        write_others(self.path, others)

    def describe_user(self, user: User) -> Listed:
        folder, counts = self.folder(user.id) / ADAPTER, (user.id, len(user.history), len(user.queries))
        if (folder / TRAINED).is_file():
            trained = read_versioned(folder / TRAINED, Trained, _RETRAIN)
            if trained.history == digest_of(user):
                return Listed(
                    *counts, folder, trained.seconds, sum(f.stat().st_size for f in folder.iterdir())
                )
        return Listed(*counts, None, 0.0, 0)


@contextmanager
def _reading(path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
        raise SaltusError(f"{path} is damaged ({describe(error):.200}); {remedy}") from None


def load_engine(store: Path, recipe: UsersRecipe, deterministic: bool = False) -> Engine:
    """The shared model, with a new adapter that changes nothing yet."""
    model = recipe.model
    if (merged := store / MODEL).is_dir():
        model = model.model_copy(update={"name": str(merged.resolve()), "template": None})
    elif recipe.data.others or recipe.data.generated:
        raise SaltusError(f"{merged} is missing; {_RESTORE}")
    return Engine.load(model, recipe.engine, seed=derive(recipe.seed, "user"), deterministic=deterministic)


def write_others(store: Path, others: Sequence[User]) -> None:
    hashes, alike = (sorted({hashed(spell(user.id)) for user in others}) for spell in (str, folded))
    files.write_json(store / OTHERS, {"format": FORMAT, "hashes": hashes, "folded": alike})


def _read_others(store: Path) -> _Others:
    file = store / OTHERS
    return read_versioned(file, _Others, _RESTORE) if file.is_file() else _Others(hashes=frozenset())


def refuse_others(store: Path, users: Iterable[User], case_sensitive: bool) -> None:
    """Refuse users whom the shared adapter was trained on."""
    others = _read_others(store)
    for user in users:
        if hashed(user.id) in others.hashes:
            raise SaltusError(
                f"{user.id!r} is among the others, whose data is in the shared adapter; "
                "take them out of this file, or make a new store"
            )
        if not case_sensitive and others.has_look_alike(user.id):
            raise SaltusError(
                f"{user.id!r} looks like an id among the others, whose data is in the shared adapter; take "
                "them out of this file, or if they are two people, set data.case_sensitive=true"
            )


def digest_of(user: User) -> str:
    return hashed(repr([(item.input, item.output, item.date) for item in user.history]))
