"""A user, and what they wrote."""

from collections import Counter
from collections.abc import Iterable

from saltus.settings import Table


class Item(Table):
    input: str = ""
    """Empty for text that answers nothing, such as a post."""
    output: str
    date: str | None = None
    """In UTC, written so that it sorts."""
    id: str | None = None

    def may_be(self, other: "Item") -> bool:
        """The same text, and no dates that tell the two apart."""
        alike = (self.input, self.output) == (other.input, other.output)
        return alike and (self.date == other.date or None in (self.date, other.date))


class User(Table):
    id: str
    history: tuple[Item, ...] = ()
    """Oldest first. Items with no date come last, as they were given."""
    queries: tuple[Item, ...] = ()
    """Held out, and never trained on."""
    profile: str | None = None

    def with_more(self, other: "User") -> "User":
        """Items that are already here are not added again. What is held out stays so."""
        history = _union(self.history, (item for item in other.history if item not in self.queries))
        queries = _union(self.queries, (item for item in other.queries if item not in self.history))
        profile = self.profile if history == self.history else None
        return User(id=self.id, history=history, queries=queries, profile=profile)


def by_date(items: Iterable[Item]) -> tuple[Item, ...]:
    return tuple(sorted(items, key=lambda item: (item.date is None, item.date or "")))


def _union(old: tuple[Item, ...], new: Iterable[Item]) -> tuple[Item, ...]:
    return by_date([*old, *(Counter(new) - Counter(old)).elements()])
