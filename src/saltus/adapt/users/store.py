"""The folder that holds a shared model, and each user's history and adapter."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from saltus import files
from saltus.adapt.recipe import read_recipe
from saltus.adapt.users.recipe import UsersRecipe
from saltus.adapt.users.records import User
from saltus.adapt.users.tasks import TASKS
from saltus.engine import Engine
from saltus.errors import SaltusError, describe, unknown
from saltus.seeds import derive
from saltus.settings import Table, read_versioned
from saltus.train.checkpoints import writing
from saltus.train.folder import RunFolder

MODEL, SHARED, OTHERS = "model", "shared", "others.json"
CARD, USER, ADAPTER, TRAINED = "store.json", "user.json", "adapter", "trained.json"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
FORMAT = 1
_RESTORE = "restore it from a copy"
_RETRAIN = "remove it, and --resume trains it again"


class Card(Table):
    format: int = FORMAT
    task: str
    deleted: tuple[str, ...] = ()
    """Hashes of ids, so that resuming from the old file does not bring those users back."""


class _Others(Table):
    format: int = FORMAT
    hashes: frozenset[str]


class _Saved(User):
    format: int = FORMAT


class Trained(Table):
    format: int = FORMAT
    history: str
    """A digest of what the adapter learned."""
    seconds: float


class Listed(NamedTuple):
    id: str
    items: int
    queries: int
    adapter: Path | None
    """`None` until one has been trained on the present history."""
    seconds: float
    bytes: int


def is_store(path: Path) -> bool:
    return (path / CARD).is_file()


class UserStore:
    """What `personalize` made. `users`, `delete` and `export` are public."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not is_store(self.path):
            raise SaltusError(f"{path} is no store of users; make one with `saltus personalize train`")
        self.card = read_versioned(self.path / CARD, Card, _RESTORE)
        if self.card.task not in TASKS:
            raise unknown(f"task in {self.path / CARD}:", self.card.task, TASKS)

    def users(self) -> list[Listed]:
        return sorted(map(self.listed, self.all()))

    def delete(self, user: str) -> None:
        """Remove all that the store holds of a user."""
        with self.held():
            self._refuse_unknown(user)
            self.mark(user, deleted=True)
            files.remove(self.folder(user))

    def export(self, user: str, out: str | Path) -> None:
        """Write a user's history, and an adapter that needs nothing from the store.

        A LoRA takes the shared one in. Any other kind gets a copy of the merged model.
        """
        self._refuse_unknown(user)
        if not (adapter := self.listed(self._read(self.folder(user))).adapter):
            raise SaltusError(f"{user!r} has no adapter: no history, or a training that is not finished")
        if Path(out).exists():
            raise SaltusError(f"{out} exists; give --out a new folder")
        base, shared, merged = self.recipe({}).model.name, self.path / SHARED, self.path / MODEL
        with _reading(adapter, _RETRAIN):
            config, weights = json.loads((adapter / CONFIG).read_bytes()), load_file(adapter / WEIGHTS)
            joins = shared.is_dir() and config["peft_type"] == "LORA" and not config["use_dora"]
        if joins:  # As further ranks. The two have the same layers, rank and scale.
            with _reading(shared, _RESTORE):
                theirs = load_file(shared / WEIGHTS)
                weights = {k: torch.cat([theirs[k], ours], int("lora_B" in k)) for k, ours in weights.items()}
                config |= {"r": 2 * config["r"], "lora_alpha": 2 * config["lora_alpha"]}
        with writing(Path(out)), files.atomic(Path(out)) as scratch:
            if merged.is_dir() and not joins:
                shutil.copytree(merged, scratch / (base := MODEL))
            files.write_json(scratch / CONFIG, config | {"base_model_name_or_path": base})
            save_file(weights, scratch / WEIGHTS)
            shutil.copyfile(self.folder(user) / USER, scratch / USER)

    def recipe(self, changes: Mapping[str, Any], may_change: tuple[str, ...] = ()) -> UsersRecipe:
        for key in (key for key in changes if not key.startswith(("engine.", *may_change))):
            allowed = ", ".join(("engine.", *may_change))
            raise SaltusError(f"{key} cannot be set here; only keys that start with {allowed}")
        return read_recipe(UsersRecipe, self.path, changes)

    @contextmanager
    def held(self) -> Iterator[None]:
        with RunFolder(self.path).claim(resume=True):
            files.remove_partials(self.path)
            self.card = UserStore(self.path).card
            yield

    def folder(self, user: str) -> Path:
        """The hash tells users apart on any file system. The start is only for people."""
        start = re.sub(r"[^a-z0-9]+", "_", user.lower())[:24]
        return self.path / "users" / f"{start}-{_hash(user)}"

    def _refuse_unknown(self, user: str) -> None:
        if not self.folder(user).is_dir():
            raise SaltusError(f"{self.path} has no user {user!r}; `saltus personalize list` names them")

    def find(self, user: str) -> User | None:
        return self._read(folder) if ((folder := self.folder(user)) / USER).is_file() else None

    def all(self) -> Iterator[User]:
        return (self._read(file.parent) for file in sorted(self.path.glob(f"users/[!.]*/{USER}")))

    def _read(self, folder: Path) -> User:
        saved = read_versioned(folder / USER, _Saved, "delete that user, and add their history again")
        return User(id=saved.id, history=saved.history, queries=saved.queries, profile=saved.profile)

    def write(self, user: User) -> None:
        files.write_json(self.folder(user.id) / USER, _Saved(**dict(user)).model_dump(exclude_none=True))

    def was_deleted(self, user: str) -> bool:
        return _hash(user) in self.card.deleted

    def mark(self, user: str, deleted: bool) -> None:
        hashes = {*self.card.deleted} - {_hash(user)} | ({_hash(user)} if deleted else set())
        if hashes != {*self.card.deleted}:
            self.card = Card(task=self.card.task, deleted=tuple(sorted(hashes)))
            files.write_json(self.path / CARD, self.card.model_dump())

    def listed(self, user: User) -> Listed:
        folder, found = self.folder(user.id) / ADAPTER, (user.id, len(user.history), len(user.queries))
        if (folder / TRAINED).is_file():
            trained = read_versioned(folder / TRAINED, Trained, _RETRAIN)
            if trained.history == digest_of(user):
                return Listed(
                    *found, folder, trained.seconds, sum(f.stat().st_size for f in folder.iterdir())
                )
        return Listed(*found, None, 0.0, 0)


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


def note_others(store: Path, others: Iterable[User]) -> None:
    files.write_json(store / OTHERS, {"format": FORMAT, "hashes": sorted(_hash(user.id) for user in others)})


def refuse_others(store: Path, users: Iterable[User]) -> None:
    if (store / OTHERS).is_file():
        hashes = read_versioned(store / OTHERS, _Others, _RESTORE).hashes
        for user in (user for user in users if _hash(user.id) in hashes):
            raise SaltusError(
                f"{user.id!r} is among the others, and could never be deleted from the shared adapter; "
                "take them out of this file, or make a new store"
            )


def digest_of(user: User) -> str:
    return _hash(repr([(item.input, item.output, item.date) for item in user.history]))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
