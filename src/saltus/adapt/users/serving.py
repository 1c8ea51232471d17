"""Serving a store: a request's `model` is a user's id."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from saltus.adapt.users.prompts import Prompter, make_prompter
from saltus.adapt.users.recipe import UsersRecipe
from saltus.adapt.users.records import User
from saltus.adapt.users.store import ADAPTER, CARD, MODEL, TRAINED, USER, UserStore, load_engine
from saltus.adapt.users.tasks import TASKS
from saltus.engine.adapters import Adapter
from saltus.engine.chat.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.serve.model import ServedModel
from saltus.serve.protocol import ApiError, Chat
from saltus.serve.tested import EvalConditions
from saltus.serve.threads import on_thread


class _Loaded(NamedTuple):
    stamp: object
    prompter: Prompter
    adapter: Adapter | None


@dataclass
class ServedUsers(ServedModel):
    """Serves each request with its user's adapter, profile and retrieved history."""

    store: UserStore
    recipe: UsersRecipe
    shared: object
    """The file stamp of the shared model that the engine has loaded."""
    loaded: dict[str, _Loaded] = field(default_factory=dict)
    """An LRU cache of users. The least recently used comes first."""
    _card: object = None
    _loading: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)
    """A lock for each user, so that one with a long history keeps no other waiting."""
    has_adapters: ClassVar[bool] = True

    async def find(self, chat: Chat) -> tuple[Adapter | None, list[Message]]:
        await self._forget_deleted()
        if _shared_stamp(self.store) != self.shared:
            raise ApiError("the store's shared model has been trained anew; restart the server", status=503)
        is_shared = chat.model == self.name
        user = self._load(User(id=self.name), None) if is_shared else await self._get(chat.model)
        *earlier, last = chat.history
        if last["role"] == "user":
            build_prompt = partial(
                user.prompter.prompt, last["content"], self.recipe.prompt.retrieved, profile=True
            )
            last = {**last, "content": await on_thread(build_prompt)}
        return user.adapter, [*earlier, last]

    async def _get(self, name: str) -> _Loaded:
        async with self._loading.setdefault(name, asyncio.Lock()):
            store = self.store
            # The thread may outlive a request whose client left, so it changes nothing here.
            user = await on_thread(partial(self._refresh, name, self.loaded.pop(name, None)))
            if store is self.store:  # Otherwise somebody has been deleted meanwhile.
                self.loaded[name] = user
            if len(self.loaded) > self.recipe.serve.loaded:
                del self.loaded[next(iter(self.loaded))]
        return user

    async def _forget_deleted(self) -> None:
        card = _file_stamp(self.store.path / CARD)
        if card != self._card:
            self.store = UserStore(self.store.path)
            self.loaded.clear()
            await self.engine.compute(self.engine.clear_caches)
            self._card = card  # Last, since the wait may be cancelled.

    def _refresh(self, name: str, cached: _Loaded | None) -> _Loaded:
        """The cached user if their files are unchanged, and otherwise the user loaded anew."""
        name = self.store.spelling(name)
        folder = self.store.folder(name)
        stamp = [_file_stamp(folder / USER), _file_stamp(folder / ADAPTER / TRAINED)]
        if cached and cached.stamp == stamp:
            return cached
        user = self.store.find(name)
        if not user:
            raise ApiError(f"there is no model or user {name!r:.200} here", "model", 404, "model_not_found")
        if user.history and not stamp[1]:
            raise ApiError(f"the adapter of {name!r} is not trained yet", "model", 503)
        return self._load(user, stamp)

    def _load(self, user: User, stamp: object) -> _Loaded:
        prompter = make_prompter(user, TASKS[self.store.card.task], self.recipe.prompt, self.engine.template)
        folder = self.store.folder(user.id) / ADAPTER
        return _Loaded(stamp, prompter, self.engine.load_adapter(folder, user.id) if user.history else None)


def open_users(name: str, changes: Mapping[str, Any], checkpoint: str | None) -> ServedUsers:
    if checkpoint:
        raise SaltusError(f"{name} is a store of users, and has no checkpoints")
    store = UserStore(name)
    recipe = store.recipe(changes, ("serve.", "prompt."))
    if store.find(name):
        raise SaltusError(f"{name!r} names both the store and a user; give the store by another path")
    if recipe.prompt.retrieved:
        require("search", "bm25s")
    shared = _shared_stamp(store)
    tested = EvalConditions(temperature=0, closes_reasoning=True)  # As in `eval`.
    return ServedUsers(load_engine(store.path, recipe), name, store, recipe, shared, tested=tested)


def _shared_stamp(store: UserStore) -> object:
    return _file_stamp(store.path / MODEL / "config.json")


def _file_stamp(file: Path) -> tuple[int, int] | None:
    """A value that changes when the file is replaced."""
    try:
        stat = file.stat()
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_mtime_ns
