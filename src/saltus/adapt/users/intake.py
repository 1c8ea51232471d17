"""Filtering a file's users and rows before they go into a store."""

import logging
from collections.abc import Collection, Sequence

from saltus.adapt.users.records import User, without
from saltus.adapt.users.store import UserStore

log = logging.getLogger("saltus")


def without_deleted(
    store: UserStore, users: Sequence[User], case_sensitive: bool, restored: Collection[str] = ()
) -> list[User]:
    kept = [user for user in users if user.id in restored or not store.is_blocked(user.id, case_sensitive)]
    if count := len(users) - len(kept):
        log.info("Leaving out %d deleted users; `saltus personalize add --restore ID` takes one back.", count)
    return kept


def not_yet_stored(store: UserStore, users: Sequence[User]) -> list[User]:
    """The users that the store lacks. A stored history is kept, as rows may have been dropped on purpose."""
    new, differing = [], 0
    for user in users:
        if old := store.find(user.id):
            differing += old.with_more(user) != old
        else:
            new.append(user)
    if differing:
        log.warning("leaving out more rows of %d stored users; `personalize add` reads them", differing)
    return new


def merged(store: UserStore, users: Sequence[User], replace: bool) -> list[User]:
    """Each user's new rows, merged with their stored ones."""
    results, held_out, learned = [], 0, 0
    for user in users:
        old = store.find(user.id) or User(id=user.id)
        new = old.with_more(user, replace)
        results.append(new)
        held_out += len(user.history) - len(without(user.history, old.queries))
        learned += len(user.queries) - len(without(user.queries, new.history))
    if held_out:
        log.info("Leaving out %d rows that repeat held-out queries.", held_out)
    if learned:
        log.info("Leaving out %d queries that repeat stored history, and so cannot be held out.", learned)
    return results


def without_copies(others: Sequence[User], users: Sequence[User]) -> list[User]:
    """The other users, without rows that have both the input and the output of some user's query."""
    held_out = {query.content for user in users for query in user.queries}
    kept = [
        User(
            id=other.id,
            history=tuple(item for item in other.history if item.content not in held_out),
            queries=tuple(item for item in other.queries if item.content not in held_out),
        )
        for other in others
    ]
    if count := _rows(others) - _rows(kept):
        log.info("Leaving out %d rows of the others that are copies of users' held-out queries.", count)
    return kept


def _rows(users: Sequence[User]) -> int:
    return sum(len(user.history) + len(user.queries) for user in users)
