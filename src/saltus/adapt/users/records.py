"""A user's record: their history, their held-out queries, and the rules that keep the two apart."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable

from saltus.seeds import wide
from saltus.settings import Config


class Item(Config):
    """One row of a user's data."""

    input: str = ""
    """The input is empty for text that answers nothing, such as a post."""
    output: str
    date: str | None = None
    """The date in UTC, in ISO format."""
    id: str | None = None

    @property
    def content(self) -> tuple[str, str]:
        """The input and the output, normalised for case, spacing and Unicode form."""
        return _normalised(self.input), _normalised(self.output)


class DuplicateFilter:
    """Contains any item with the input of one of `items`, or with its output where either has no input."""

    def __init__(self, items: Iterable[Item]) -> None:
        contents = [item.content for item in items]
        self._inputs = {item_input for item_input, _ in contents}
        self._outputs = {output for _, output in contents}
        self._bare_outputs = {output for item_input, output in contents if not item_input}

    def __contains__(self, item: Item) -> bool:
        item_input, output = item.content
        return (
            (item_input in self._inputs or output in self._bare_outputs)
            if item_input
            else output in self._outputs
        )


class User(Config):
    id: str
    history: tuple[Item, ...] = ()
    """The training items, oldest first. Items with no date come last, in the file's order."""
    queries: tuple[Item, ...] = ()
    """The held-out items, which are never trained on."""
    profile: str | None = None

    def with_history(self, history: tuple[Item, ...]) -> "User":
        """The user with another history. A profile is dropped if its history changes."""
        profile = self.profile if history == self.history else None
        return User(id=self.id, history=history, queries=self.queries, profile=profile)

    def trainable(self) -> "User":
        """The user without the history items that repeat a query."""
        return self.with_history(without(self.history, self.queries))

    def holding_out(self, share: float) -> "User":
        """The user with the newest `share` of the history as queries, except items that repeat older ones."""
        count = math.floor(share * len(self.history) + 1e-9)
        if self.queries or not count:
            return self
        items = self.history
        # Ties go by content, so that the order of a file's lines decides nothing.
        order = sorted(range(len(items)), key=lambda i: (_date_key(items[i]), wide(*items[i].content)))
        held_out, learned = set(order[-count:]), order[:-count]
        while learned:
            duplicates = DuplicateFilter(items[i] for i in learned)
            learned = [i for i in held_out if items[i] in duplicates]
            held_out.difference_update(learned)
        history = tuple(item for i, item in enumerate(items) if i not in held_out)
        return User(id=self.id, history=history, queries=tuple(items[i] for i in sorted(held_out)))

    def with_more(self, other: "User", replace: bool = False) -> "User":
        """The user with the rows of `other` added.

        A query stays held out, even if the history is replaced. An item that was trained on never becomes a
        query.
        """
        kept = () if replace else self.history
        history = _union(kept, without(other.history, self.queries))
        queries = _union(self.queries, without(other.queries, history))
        return self.with_history(history).model_copy(update={"queries": queries})


def without(items: Iterable[Item], others: Iterable[Item]) -> tuple[Item, ...]:
    """The items that repeat none of the `others`."""
    duplicates = DuplicateFilter(others)
    return tuple(item for item in items if item not in duplicates)


def by_date(items: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(sorted(items, key=_date_key))


def _date_key(item: Item) -> tuple[bool, str]:
    return item.date is None, item.date or ""


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _union(old: tuple[Item, ...], new: Iterable[Item]) -> tuple[Item, ...]:
    """Merge by date. Each old item cancels one new item of the same content, unless their dates differ."""
    unmatched, rest = Counter((item.content, item.date) for item in old), []
    for item in new:
        key = item.content, item.date
        if unmatched[key]:
            unmatched[key] -= 1
        else:
            rest.append(item)
    dated = Counter(content for content, date in unmatched.elements() if date)
    undated = Counter(content for content, date in unmatched.elements() if not date)
    added = []
    for item in rest:
        spare = undated if item.date else dated
        if spare[item.content]:
            spare[item.content] -= 1
        else:
            added.append(item)
    return by_date([*old, *added])
