"""Made-up users who file the same messages in conflicting ways."""

import itertools
from random import Random

from saltus.adapt.users.records import Item, User
from saltus.seeds import wide

SENDERS = ("Ann", "Bob", "Eve", "Joe")
TOPICS = ("money", "travel", "sport", "food")
DAYS = ("Monday", "Tuesday", "Friday", "Sunday")
FOLDERS = ("red", "green", "blue", "black")
HISTORY_LENGTHS, QUERIES = (16, 32), 12


def generated_users(count: int, prefix: str, seed: int) -> list[User]:
    """Users who each file by sender, topic or day, with their own rule. No query is in a history."""
    users = []
    for number in range(count):
        rng = Random(wide(seed, prefix, number))
        folders = dict(zip((SENDERS, TOPICS, DAYS)[number % 3], rng.sample(FOLDERS, 4), strict=True))
        messages = list(itertools.product(SENDERS, TOPICS, DAYS))
        items = tuple(
            Item(input="{} wrote about {} on {}.".format(*message), output=folders[message[number % 3]])
            for message in rng.sample(messages, QUERIES + HISTORY_LENGTHS[number % 2])
        )
        users.append(User(id=f"{prefix}-{number}", history=items[QUERIES:], queries=items[:QUERIES]))
    return users
