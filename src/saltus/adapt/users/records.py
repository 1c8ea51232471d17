"""A user, what they wrote, and which of it is held out."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable

from saltus.seeds import wide
from saltus.settings import Config


class Item(Config):
    input: str = ""
    """Empty for text that answers nothing, such as a post."""
    output: str
    date: str | None = None
    """In UTC, written so that it sorts."""
    id: str | None = None

    @property
    def content(self) -> tuple[str, str]:
        """The input and the output, whatever their case, spacing and Unicode form."""
        return _plain(self.input), _plain(self.output)


class Contents:
    """Has any item with the input of one of `items`, or with its output where either has no input."""

    def __init__(self, items: Iterable[Item]) -> None:
        contents = [item.content for item in items]
        self._inputs = {given for given, _ in contents}
        self._outputs = {output for _, output in contents}
        self._bare_outputs = {output for given, output in contents if not given}

    def __contains__(self, item: Item) -> bool:
        given, output = item.content
        return (given in self._inputs or output in self._bare_outputs) if given else output in self._outputs


class User(Config):
    id: str
    history: tuple[Item, ...] = ()
    """Oldest first. Items with no date come last, as they were given."""
    queries: tuple[Item, ...] = ()
    """Held out, and never trained on."""
    profile: str | None = None

    def with_history(self, history: tuple[Item, ...]) -> "User":
        """A profile stands only as long as the history that it was written from."""
        profile = self.profile if history == self.history else None
        return User(id=self.id, history=history, queries=self.queries, profile=profile)

    def trainable(self) -> "User":
        """Without the history that repeats a query."""
        return self.with_history(without(self.history, self.queries))

    def holding_out(self, share: float) -> "User":
        """With the newest `share` of the history as queries, less the items that repeat older ones."""
        if self.queries or not (count := math.floor(share * len(self.history) + 1e-9)):
            return self
        items = self.history
        # Ties go by content, so that the order of a file's lines decides nothing.
        order = sorted(range(len(items)), key=lambda i: (_age(items[i]), wide(*items[i].content)))
        held_out, learned = set(order[-count:]), order[:-count]
        while learned:
            contents = Contents(items[i] for i in learned)
            learned = [i for i in held_out if items[i] in contents]
            held_out.difference_update(learned)
        history = tuple(item for i, item in enumerate(items) if i not in held_out)
        return User(id=self.id, history=history, queries=tuple(items[i] for i in sorted(held_out)))

    def with_more(self, other: "User", replace: bool = False) -> "User":
        """What is held out stays so, even if the history is replaced. What was learned is never held out."""
        kept = () if replace else self.history
        history = _union(kept, without(other.history, self.queries))
        queries = _union(self.queries, without(other.queries, history))
        return self.with_history(history).model_copy(update={"queries": queries})


def without(items: Iterable[Item], others: Iterable[Item]) -> tuple[Item, ...]:
    """The items that repeat none of the `others`."""
    contents = Contents(others)
    return tuple(item for item in items if item not in contents)


def by_date(items: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(sorted(items, key=_age))


def _age(item: Item) -> tuple[bool, str]:
    return item.date is None, item.date or ""


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _union(old: tuple[Item, ...], new: Iterable[Item]) -> tuple[Item, ...]:
    """Each old item stands for one new item of the same content, unless their dates tell the two apart."""
    unmatched, rest = Counter((item.content, item.date) for item in old), []
    for item in new:
        if unmatched[key := (item.content, item.date)]:
            unmatched[key] -= 1
        else:
            rest.append(item)
    dated = Counter(content for content, date in unmatched.elements() if date)
    undated = Counter(content for content, date in unmatched.elements() if not date)
    added = []
    for item in rest:
        if (spare := undated if item.date else dated)[item.content]:
            spare[item.content] -= 1
        else:
            added.append(item)
    return by_date([*old, *added])
