"""Every reply that was paid for: kept on disk, counted against the budget, and never asked for twice."""

import asyncio
import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Coroutine
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import PositiveInt

from saltus.credentials import scrub
from saltus.endpoint import Refused, TooLong
from saltus.errors import SaltusError, check_format
from saltus.rollout.speakers import Answer, Ask, RemoteSpeaker, Speaker
from saltus.settings import Config

T = TypeVar("T")

FORMAT = 1
TEST = "test"
"""The account of the held-out tests, which are outside the budget."""
FRAME = 200
"""More tokens than a chat template, or our own wording, adds to a request."""


class Budget(Config):
    """The `[budget]` table. Calls and tokens are the acting and the writing model's together."""

    rounds: PositiveInt = 20
    calls: PositiveInt | None = None
    tokens: PositiveInt | None = None


class OutOfBudget(SaltusError):
    pass


class Ledger:
    def __init__(self, path: Path | None, budget: Budget) -> None:
        self.path, self.budget = path, budget
        self.spent: dict[str, Counter[str]] = defaultdict(Counter)
        """Calls and tokens, for each account."""
        self._entries: dict[str, dict[str, Any]] = {}
        self._pending: dict[str, Counter[str]] = {}
        self._settled = asyncio.Condition()
        # A last line that a crash cut short is written over.
        self._whole = (text := path.read_bytes() if path and path.exists() else b"").rfind(b"\n") + 1
        for number, line in enumerate(text[: self._whole].splitlines(), 1):
            try:
                check_format(path, (entry := json.loads(line))["format"], FORMAT)
                self._enter(entry)
                if "refused" in entry and not entry["too_long"]:  # Its cause, as a quota, may have passed.
                    del self._entries[entry["key"]]
            except (ValueError, KeyError, TypeError):
                raise SaltusError(f"{path}, line {number}, is damaged; delete that line") from None

    async def answer(self, speaker: Speaker, account: str, ask: Ask) -> Answer:
        fields = asdict(ask if ask.temperature else replace(ask, seed=0))
        asked = json.dumps([account, fields], default=bytes.hex).encode()  # An image's.
        key = hashlib.sha256(asked).hexdigest()[:32]
        # No token is shorter than a byte.
        most = Counter(calls=1, tokens=len(asked) + FRAME + _longest_reply(speaker, ask))
        cost = Counter[str]() if account == TEST else most
        async with self._settled:
            # What is under way may cost less than was set aside, and is in any case let finish.
            await self._settled.wait_for(
                lambda: (
                    key in self._entries
                    or not self._pending
                    or (key not in self._pending and not self._exceeded(cost))
                )
            )
        if key not in self._entries:
            if limit := self._exceeded(cost):
                raise OutOfBudget(f"budget.{limit} = {getattr(self.budget, limit)} is spent")
            await self._buy(speaker, ask, {"format": FORMAT, "key": key, "account": account}, cost)
        if "refused" in (entry := self._entries[key]):
            raise (TooLong if entry["too_long"] else Refused)(entry["refused"])
        return Answer(**entry["answer"])

    async def _buy(self, speaker: Speaker, ask: Ask, entry: dict[str, Any], cost: Counter[str]) -> None:
        self._pending[entry["key"]] = cost
        try:
            try:
                entry["answer"] = asdict(await speaker.answer(ask))
            except Refused as refusal:
                entry |= {"refused": str(refusal), "too_long": isinstance(refusal, TooLong)}
            if self.path:
                self._append(self.path, scrub(json.dumps(entry)).encode() + b"\n")
            self._enter(entry)
        finally:
            del self._pending[entry["key"]]
            async with self._settled:
                self._settled.notify_all()

    def _append(self, path: Path, line: bytes) -> None:
        try:
            with path.open("ab") as file:
                file.truncate(self._whole)
                file.write(line)
        except OSError as error:  # Within an episode, it would pass for the agent's fault.
            raise SaltusError(
                f"cannot add a reply to {path}: {error.strerror}; mend that, and resume"
            ) from None
        self._whole += len(line)

    def _enter(self, entry: dict[str, Any]) -> None:
        answer = Answer("") if "refused" in entry else Answer(**entry["answer"])
        self._entries[entry["key"]] = entry
        self.spent[entry["account"]].update(calls=1, tokens=answer.prompt_tokens + answer.reply_tokens)

    def _exceeded(self, cost: Counter[str]) -> str | None:
        owed = [cost, *self._pending.values(), *(own for name, own in self.spent.items() if name != TEST)]
        for limit in cost:
            if (most := getattr(self.budget, limit)) and sum(own[limit] for own in owed) > most:
                return limit
        return None


def _longest_reply(speaker: Speaker, ask: Ask) -> int:
    options = speaker.settings.options if isinstance(speaker, RemoteSpeaker) else {}
    limit = options.get("max_completion_tokens") or options.get("max_tokens")
    return int(limit or ask.max_tokens + ask.reasoning_tokens) * int(options.get("n") or 1)


@dataclass(frozen=True)
class Paid:
    """A speaker whose replies go through a ledger."""

    speaker: Speaker
    ledger: Ledger
    account: str

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.speaker.run(work)

    async def answer(self, ask: Ask) -> Answer:
        return await self.ledger.answer(self.speaker, self.account, ask)
