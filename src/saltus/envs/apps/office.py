"""The full form: contacts, mail, bills and to-dos. A scenario is one job, done for one kind of people."""

import copy
import random
import textwrap
from collections.abc import Callable
from itertools import product
from typing import Any, ClassVar

from saltus.envs.generated import PEOPLE

PAGE = 5
TOPICS = ("rent", "travel", "dinner", "books")
FIELDS = {
    "contacts": {"city": ("Oslo", "Lima", "Rome", "Pune"), "group": ("family", "work", "club", "school")},
    "mail": {"topic": TOPICS},
    "bills": {"topic": TOPICS},
    "todos": {"topic": TOPICS},
}
# Which people: the words, and the table and field that tell.
WHO = {
    "city": ("my contacts in {}", "contacts", "city"),
    "group": ("my contacts in the group {}", "contacts", "group"),
    "writers": ("the people who sent me mail about {}", "mail", "topic"),
    "creditors": ("the people with a bill, open or not, for {}", "bills", "topic"),
    "partners": ("the people with a to-do, open or not, about {}", "todos", "topic"),
}
# Each is a function that closes an open row: the words, the table, and the status that it leaves.
JOBS = {
    "archive_mail": ("Archive all open mail from", "mail", "archived"),
    "delete_mail": ("Delete all open mail from", "mail", "deleted"),
    "pay_bill": ("Pay every open bill from", "bills", "paid"),
    "decline_bill": ("Decline every open bill from", "bills", "declined"),
    "finish_todo": ("Finish every open to-do for", "todos", "finished"),
    "cancel_todo": ("Cancel every open to-do for", "todos", "cancelled"),
}
MANUAL = f"""Operate apps by writing Python, one block a turn. Variables are kept, and you see what you print.
list_contacts(page=0) gives dicts with person, city and group.
list_mail(page=0), list_bills(page=0) and list_todos(page=0) give dicts with id, person, topic and status.
A page has up to {PAGE} rows, and is empty past the end. These close a row whose status is "open", for good:
{", ".join(f"{job}(id)" for job in JOBS)}.
Change nothing else, and call done() when you have finished."""
READ_ALL = """def read_all(listing):
    rows, page = [], 0
    while found := listing(page):
        rows, page = rows + found, page + 1
    return rows"""


class Office:
    """The apps of one episode. `state` should end as `goal`, and the blocks of `solution` take it there."""

    scenarios: ClassVar = {
        f"{job}-{who}": FIELDS[WHO[who][1]][WHO[who][2]] for job, who in product(JOBS, WHO)
    }
    manual, max_steps, choices = MANUAL, 10, None
    finished = False  # Only `done` ends the episode.

    def __init__(self, scenario: str, argument: str, rng: random.Random, skills: bool) -> None:
        job, who = scenario.split("-")
        (_, source, field), (_, table, status) = WHO[who], JOBS[job]
        wanted: list[dict[str, Any]] = []
        while not wanted or all(row["status"] != "open" for row in self.goal[table]):  # Some, but not all.
            self.state = {name: _rows(name, rng) for name in FIELDS}
            self.goal: dict[str, list[dict[str, Any]]] = copy.deepcopy(self.state)
            people = {row["person"] for row in self.state[source] if row[field] == argument}
            wanted = [row for row in self.goal[table] if row["person"] in people and row["status"] == "open"]
            for row in wanted:
                row["status"] = status
        self.functions: dict[str, Callable[..., Any]] = {f"list_{t}": self._lister(t) for t in FIELDS}
        self.functions |= {name: self._closer(name) for name in JOBS}
        self.solution = [
            f'{READ_ALL}\npeople = [row["person"] for row in read_all(list_{source}) '
            f'if row["{field}"] == "{argument}"]\nprint(people)',
            f"for row in read_all(list_{table}):\n"
            f'    if row["person"] in people and row["status"] == "open":\n        {job}(row["id"])\ndone()',
        ]
        function = (
            f"{READ_ALL}\ndef {job}_by_{who}({field}):\n"
            f'    people = [row["person"] for row in read_all(list_{source}) if row["{field}"] == {field}]\n'
            + textwrap.indent(self.solution[1].removesuffix("\ndone()"), "    ")
        )
        self.skill = (function, f'{job}_by_{who}("{argument}")\ndone()') if skills else None

    @staticmethod
    def instruction(scenario: str, argument: str) -> str:
        job, who = scenario.split("-")
        return f"{JOBS[job][0]} {WHO[who][0].format(argument)}."

    def _lister(self, table: str) -> Callable[..., Any]:
        def listing(page: int = 0) -> list[dict[str, Any]]:
            if not isinstance(page, int) or page < 0:
                raise ValueError("a page is a whole number, from 0")
            return self.state[table][PAGE * page : PAGE * (page + 1)]

        listing.__qualname__ = f"list_{table}"
        return listing

    def _closer(self, job: str) -> Callable[..., Any]:
        _, table, status = JOBS[job]

        def close(id: int) -> None:
            for row in self.state[table]:
                if row["id"] == id and row["status"] == "open":
                    row["status"] = status
                    return
            raise ValueError(f"no open row of {table} has the id {id!r:.40}")

        close.__qualname__ = job
        return close


def _rows(table: str, rng: random.Random) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"person": person} for person in PEOPLE]
    if table != "contacts":
        statuses = ["open"] * 6 + [status for _, of, status in JOBS.values() if of == table]
        rows = [
            {"id": number, "person": rng.choice(PEOPLE), "status": rng.choice(statuses)}
            for number in rng.sample(range(100, 1000), rng.randint(7, 12))
        ]
    return [row | {field: rng.choice(values) for field, values in FIELDS[table].items()} for row in rows]
