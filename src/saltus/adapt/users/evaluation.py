"""Evaluating a store: an ablation over retrieval, profile and adapter."""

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
from saltus.adapt.users.prompts import make_prompter
from saltus.adapt.users.reading import read_users
from saltus.adapt.users.recipe import FILE_KEYS, Profile, UsersRecipe
from saltus.adapt.users.records import Item, User, without
from saltus.adapt.users.store import UserStore, load_engine
from saltus.adapt.users.tasks import TASKS
from saltus.arguments import by_key
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.train.display import Display

log = logging.getLogger("saltus")

COMPONENTS = ("retrieval", "profile", "adapter")
WAYS = {
    " + ".join(way) or "none": way for size in range(4) for way in itertools.combinations(COMPONENTS, size)
}
RESAMPLES = 2000
QUERY_BATCH_SIZE = 16


@dataclass(frozen=True)
class Way:
    """The results of one combination of components. Intervals are 95%, from a bootstrap over users."""

    scores: dict[str, float]
    interval: tuple[float, float]
    """The interval of the main metric."""
    lead_interval: tuple[float, float]
    """The interval of its difference from no personalisation."""
    by: dict[str, float]
    """The main metric on each subset of the queries."""


@dataclass(frozen=True)
class Scoreboard:
    """The result of `evaluate_users`. Printing it gives a table."""

    task: str
    users: int
    queries: int
    ways: dict[str, Way]
    parts: dict[str, int]
    """The number of queries in each subset of `Way.by`."""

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
    settings = opened.recipe(
        by_key(changes, "changes"), ("eval.", "prompt.retrieved", *FILE_KEYS, "profile.")
    )
    check_trust(settings, opened.path, by_key(changes, "changes"))
    if out and Path(out).exists():
        raise SaltusError(f"{out} exists; give --out a new folder")
    users = [
        u for u in (_queries_in(Path(file), opened, settings) if file else _held_out(opened)) if u.queries
    ]
    if not users:
        raise SaltusError("there are no queries; give a file of them, or train with data.held_out=0.2")
    for user in (user for user in users if user.history and not opened.describe_user(user).adapter):
        raise SaltusError(f"the adapter of {user.id!r} is not trained yet; finish the store with --resume")
    if not (settings.prompt.retrieved and settings.profile.items):
        log.warning("retrieval or profiles are off in the recipe; they are tried here at their defaults")
    with Display(progress) as display:
        replies = _answer(opened, settings, users, display)
    queries = [query for user in users for query in user.queries]
    if out:
        with files.atomic(Path(out)) as scratch:
            for name, texts in replies.items():
                golds = [{"id": q.id or str(i), "output": texts[i]} for i, q in enumerate(queries)]
                files.write_json(
                    scratch / f"{name.replace(' ', '')}.json", {"task": opened.card.task, "golds": golds}
                )
    return score(opened.card.task, users, replies)


def _held_out(store: UserStore) -> list[User]:
    """The stored users, without queries that repeat their history, which an older store may have."""
    stored = list(store.all())
    users = [user.model_copy(update={"queries": without(user.queries, user.history)}) for user in stored]
    if count := sum(len(user.queries) for user in stored) - sum(len(user.queries) for user in users):
        log.warning("leaving out %d stored queries that repeat history, and so are not held out", count)
    return users


def _queries_in(file: Path, store: UserStore, settings: UsersRecipe) -> Iterator[User]:
    data = settings.data.model_copy(update={"task": store.card.task, "held_out": 0})
    users, _ = read_users(file, data, store.spelling)
    has_queries = any(user.queries for user in users)
    users = without_deleted(store, users, data.case_sensitive)
    if not data.case_sensitive:
        refuse_look_alikes((user.id for user in users), store.ids())
    for user in users:
        stored = store.find(user.id)
        if not stored:
            log.warning("%r is not in the store, and gets the shared model", user.id)
        stored = stored or User(id=user.id)
        queries = user.queries if has_queries else user.history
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
    done = 0
    display.stage("users", done, len(users))
    for batch in _batches(users):
        names, requests = [], []
        for user in profiler.fill(batch, settings.profile.items or Profile().items):
            prompter = make_prompter(user, task, settings.prompt, engine.template)
            folder = store.describe_user(user).adapter
            adapter = engine.load_adapter(folder, user.id) if folder else None
            for query, (name, way) in itertools.product(user.queries, WAYS.items()):
                prompt = prompter.prompt(query.input, count * ("retrieval" in way), "profile" in way)
                names.append(name)
                requests.append((prompt, adapter if "adapter" in way else None))
        for name, reply in zip(
            names, pairs.replies(engine, requests, settings.eval.reply_tokens), strict=True
        ):
            replies[name].append(reply)
        done += len(batch)
        display.advance("users", "", done, len(users), len(batch))
    return replies


def _batches(users: Sequence[User]) -> Iterator[list[User]]:
    """Batches of users, small enough for the frozen layers' activations to stay cached between adapters."""
    batch: list[User] = []
    for user in users:
        batch.append(user)
        if sum(len(member.queries) for member in batch) >= QUERY_BATCH_SIZE or user is users[-1]:
            yield batch
            batch = []


def score(task: str, users: Sequence[User], replies: Mapping[str, Sequence[str]]) -> Scoreboard:
    queries = [(user, query) for user in users for query in user.queries]
    everything, golds = np.arange(len(queries)), [query.output for _, query in queries]
    user_indices = np.split(everything, np.cumsum([len(user.queries) for user in users])[:-1])
    resamples = np.random.default_rng(0).integers(len(users), size=(RESAMPLES, len(users)))
    lengths = np.array([len(user.history) for user, _ in queries])
    similarity = np.array([value for user in users for value in _similarity(user.queries, user.history)])
    median = int(np.quantile([len(user.history) for user in users], 0.5, method="lower"))
    subsets = {
        f"history to {median}": everything[lengths <= median],
        f"over {median}": everything[lengths > median],
        "unlike history": np.argsort(similarity, kind="stable")[: len(queries) // 3],
    }
    subsets = {name: indices for name, indices in subsets.items() if len(indices)}
    ways, resampled = {}, {}
    for name, texts in replies.items():
        metrics = measures(TASKS[task], texts, golds)
        main, _ = metrics.values()
        resampled[name] = np.array(
            [main(np.concatenate([user_indices[i] for i in row])) for row in resamples]
        )
        ways[name] = Way(
            {label: metric(everything) for label, metric in metrics.items()},
            _interval(resampled[name]),
            _interval(resampled[name] - resampled["none"]),
            {label: main(indices) for label, indices in subsets.items()},
        )
    return Scoreboard(
        task, len(users), len(queries), ways, {name: len(indices) for name, indices in subsets.items()}
    )


def _similarity(queries: Sequence[Item], history: Sequence[Item]) -> Iterator[float]:
    """Each query's greatest Jaccard similarity, over words, to an item of the history."""
    history_words = [set(words_of(item.input or item.output)) for item in history]
    for words in (set(words_of(query.input)) for query in queries):
        yield max((len(words & other) / (len(words | other) or 1) for other in history_words), default=0.0)


def _interval(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)
