"""`saltus personalize eval`: every way of personalising, side by side."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from saltus import files
from saltus.adapt import pairs
from saltus.adapt.recipe import check_trust
from saltus.adapt.rouge import words_of
from saltus.adapt.users.ids import refuse_look_alikes
from saltus.adapt.users.intake import without_deleted
from saltus.adapt.users.metrics import measures
from saltus.adapt.users.profiles import Profiler
from saltus.adapt.users.prompts import Prompter
from saltus.adapt.users.reading import read_users
from saltus.adapt.users.recipe import READING, Profile, UsersRecipe
from saltus.adapt.users.records import Item, User, without
from saltus.adapt.users.store import UserStore, load_engine
from saltus.adapt.users.tasks import TASKS
from saltus.arguments import by_key
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.train.display import Display

log = logging.getLogger("saltus")

PARTS = ("retrieval", "profile", "adapter")
WAYS = {" + ".join(way) or "none": way for size in range(4) for way in itertools.combinations(PARTS, size)}
RESAMPLES = 2000
QUERIES_TOGETHER = 16


@dataclass(frozen=True)
class Way:
    """Intervals are of 95%, and draw whole users."""

    scores: dict[str, float]
    interval: tuple[float, float]
    lead_interval: tuple[float, float]
    """Those two, and `by`, are of the first score. The lead is over no personalisation."""
    by: dict[str, float]


@dataclass(frozen=True)
class Scoreboard:
    task: str
    users: int
    queries: int
    ways: dict[str, Way]
    parts: dict[str, int]
    """The queries in each part of `Way.by`."""

    def __str__(self) -> str:
        first, second = self.ways["none"].scores
        rows = [["", first, "95% interval", "lead over none", second, *self.parts]]
        for name, way in self.ways.items():
            main, other = (f"{score:.3f}" for score in way.scores.values())
            spans = "{:.3f} to {:.3f}".format(*way.interval), "{:+.3f} to {:+.3f}".format(*way.lead_interval)
            rows.append([name, main, *spans, other, *(f"{score:.3f}" for score in way.by.values())])
        rows.append(["queries", str(self.queries), "", "", "", *map(str, self.parts.values())])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def evaluate_users(
    store: str | Path,
    file: str | Path | None = None,
    changes: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    progress: bool = False,
) -> Scoreboard:
    """Answer the store's held-out queries, or those of `file`. `out` gets the replies, in LaMP's layout."""
    require("search", "bm25s")
    opened = UserStore(store)
    settings = opened.recipe(by_key(changes, "changes"), ("eval.", "prompt.retrieved", *READING, "profile."))
    check_trust(settings, opened.path, by_key(changes, "changes"))
    if out and Path(out).exists():
        raise SaltusError(f"{out} exists; give --out a new folder")
    users = [u for u in (_asked_in(Path(file), opened, settings) if file else _held_out(opened)) if u.queries]
    if not users:
        raise SaltusError("there are no queries; give a file of them, or train with data.held_out=0.2")
    for user in (user for user in users if user.history and not opened.listed(user).adapter):
        raise SaltusError(f"the adapter of {user.id!r} is not trained yet; finish the store with --resume")
    if not (settings.prompt.retrieved and settings.profile.items):
        log.warning("retrieval or profiles are off in the recipe; they are tried here at their defaults")
    with Display(progress) as display:
        replies = _answer(opened, settings, users, display)
    queries = [query for user in users for query in user.queries]
    if out:
        with files.atomic(Path(out)) as scratch:
            for name, own in replies.items():
                golds = [{"id": q.id or str(at), "output": own[at]} for at, q in enumerate(queries)]
                files.write_json(
                    scratch / f"{name.replace(' ', '')}.json", {"task": opened.card.task, "golds": golds}
                )
    return score(opened.card.task, users, replies)


def _held_out(store: UserStore) -> list[User]:
    """An older store may have queries that its adapters were trained on, and those measure nothing."""
    stored = list(store.all())
    users = [user.model_copy(update={"queries": without(user.queries, user.history)}) for user in stored]
    if count := sum(len(user.queries) for user in stored) - sum(len(user.queries) for user in users):
        log.warning("leaving out %d stored queries that repeat history, and so are not held out", count)
    return users


def _asked_in(file: Path, store: UserStore, settings: UsersRecipe) -> Iterator[User]:
    data = settings.data.model_copy(update={"task": store.card.task, "held_out": 0})
    given, _ = read_users(file, data, store.spelling)
    marked = any(user.queries for user in given)
    given = without_deleted(store, given, data.case_sensitive)
    if not data.case_sensitive:
        refuse_look_alikes((user.id for user in given), store.ids())
    for user in given:
        if not (stored := store.find(user.id)):
            log.warning("%r is not in the store, and gets the shared model", user.id)
        stored = stored or User(id=user.id)
        queries = user.queries if marked else user.history
        if trained := len(queries) - len(without(queries, stored.history)):
            raise SaltusError(
                f"{trained} queries of {user.id!r} are in their history; take them out of {file}"
            )
        yield stored.model_copy(update={"queries": queries})


def _answer(
    store: UserStore, settings: UsersRecipe, users: list[User], display: Display
) -> dict[str, list[str]]:
    engine, profiler, task = load_engine(store.path, settings), Profiler(settings), TASKS[store.card.task]
    replies, count = defaultdict(list), settings.prompt.retrieved or 1
    display.stage("users", done := 0, len(users))
    for group in _groups(users):
        names, asked = [], []
        for user in profiler.fill(group, settings.profile.items or Profile().items):
            prompter = Prompter(user, task, settings.prompt, engine.template)
            folder = store.listed(user).adapter
            adapter = engine.load_adapter(folder, user.id) if folder else None
            for query, (name, way) in itertools.product(user.queries, WAYS.items()):
                prompt = prompter.ask(query.input, count * ("retrieval" in way), "profile" in way)
                names.append(name)
                asked.append((prompt, adapter if "adapter" in way else None))
        for name, reply in zip(names, pairs.replies(engine, asked, settings.eval.reply_tokens), strict=True):
            replies[name].append(reply)
        display.advance("users", "", done := done + len(group), len(users), len(group))
    return replies


def _groups(users: Sequence[User]) -> Iterator[list[User]]:
    """Enough for a batch, and few enough for the frozen layers' states to stay cached between adapters."""
    group: list[User] = []
    for user in users:
        group.append(user)
        if sum(len(own.queries) for own in group) >= QUERIES_TOGETHER or user is users[-1]:
            yield group
            group = []


def score(task: str, users: Sequence[User], replies: Mapping[str, Sequence[str]]) -> Scoreboard:
    asked = [(user, query) for user in users for query in user.queries]
    everything, golds = np.arange(len(asked)), [query.output for _, query in asked]
    places = np.split(everything, np.cumsum([len(user.queries) for user in users])[:-1])
    drawn = np.random.default_rng(0).integers(len(users), size=(RESAMPLES, len(users)))
    lengths = np.array([len(user.history) for user, _ in asked])
    likeness = np.array([own for user in users for own in _likeness(user.queries, user.history)])
    middle = int(np.quantile([len(user.history) for user in users], 0.5, method="lower"))
    parts = {
        f"history to {middle}": everything[lengths <= middle],
        f"over {middle}": everything[lengths > middle],
        "unlike history": np.argsort(likeness, kind="stable")[: len(asked) // 3],
    }
    parts = {name: at for name, at in parts.items() if len(at)}
    ways, resampled = {}, {}
    for name, own in replies.items():
        main, _ = (found := measures(TASKS[task], own, golds)).values()
        resampled[name] = np.array([main(np.concatenate([places[at] for at in row])) for row in drawn])
        ways[name] = Way(
            {label: measure(everything) for label, measure in found.items()},
            _middle(resampled[name]),
            _middle(resampled[name] - resampled["none"]),
            {label: main(at) for label, at in parts.items()},
        )
    return Scoreboard(task, len(users), len(asked), ways, {name: len(at) for name, at in parts.items()})


def _likeness(queries: Sequence[Item], history: Sequence[Item]) -> Iterator[float]:
    """The share of words that each query has in common with the item most like it."""
    past = [set(words_of(item.input or item.output)) for item in history]
    for words in (set(words_of(query.input)) for query in queries):
        yield max((len(words & own) / (len(words | own) or 1) for own in past), default=0.0)


def _middle(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)
