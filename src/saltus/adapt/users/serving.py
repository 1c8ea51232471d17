"""Serving a store: a request's `model` is a user's id."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from saltus.adapt.users.prompts import Prompter
from saltus.adapt.users.recipe import UsersRecipe
from saltus.adapt.users.records import User
from saltus.adapt.users.store import ADAPTER, TRAINED, USER, UserStore, load_engine
from saltus.adapt.users.tasks import TASKS
from saltus.engine.adapters import Adapter
from saltus.engine.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.serve.model import Served
from saltus.serve.protocol import Chat, Refusal


class _Loaded(NamedTuple):
    stamp: object
    prompter: Prompter
    adapter: Adapter | None


@dataclass
class ServedUsers(Served):
    store: UserStore
    recipe: UsersRecipe
    loaded: dict[str, _Loaded] = field(default_factory=dict)
    """The one used longest ago comes first."""
    _deleted: tuple[str, ...] = ()
    _loading: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def find(self, chat: Chat) -> tuple[Adapter | None, list[Message]]:
        async with self._loading:
            await self._forget_deleted()
            if chat.model == self.name:
                own = self._load(User(id=self.name), None)
            else:
                own = await asyncio.to_thread(self._user, chat.model)
        *earlier, last = chat.history
        if last["role"] == "user":
            context = own.prompter.context(last["content"], self.recipe.prompt.retrieved, profile=True)
            lines = (context, own.prompter.instruction, last["content"])
            last = {**last, "content": "\n".join(filter(None, lines))}
        return own.adapter, [*earlier, last]

    async def _forget_deleted(self) -> None:
        if (deleted := UserStore(self.store.path).card.deleted) != self._deleted:
            self._deleted = deleted
            self.loaded.clear()
            await self.engine.compute(self.engine.forget)

    def _user(self, name: str) -> _Loaded:
        folder, own = self.store.folder(name), self.loaded.pop(name, None)
        stamp = [_stamp(folder / USER), _stamp(folder / ADAPTER / TRAINED)]
        if not own or own.stamp != stamp:
            if not (user := self.store.find(name)):
                raise Refusal(f"there is no model or user {name!r} here", "model", 404, "model_not_found")
            if user.history and not stamp[1]:
                raise Refusal(f"the adapter of {name!r} is not trained yet", "model", 503)
            own = self._load(user, stamp)
        self.loaded[name] = own
        while len(self.loaded) > self.recipe.serve.loaded:
            del self.loaded[next(iter(self.loaded))]
        return own

    def _load(self, user: User, stamp: object) -> _Loaded:
        prompter = Prompter(user, TASKS[self.store.card.task], self.recipe.prompt, self.engine.template)
        folder = self.store.folder(user.id) / ADAPTER
        return _Loaded(stamp, prompter, self.engine.load_adapter(folder, user.id) if user.history else None)


def open_users(name: str, changes: Mapping[str, Any], checkpoint: str | None) -> ServedUsers:
    if checkpoint:
        raise SaltusError(f"{name} is a store of users, and has no checkpoints")
    store = UserStore(name)
    recipe = store.recipe(changes, ("serve.", "prompt."))
    return ServedUsers(load_engine(store.path, recipe), name, store, recipe)


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        return (found := file.stat()).st_ino, found.st_mtime_ns
    except FileNotFoundError:
        return None
