"""Does a user's own adapter predict their newest items better than none, and than another user's?

    python benchmarks/own_adapters.py USERS OTHERS OUT [--sizes N...] [--set KEY=VALUE...]

USERS and OTHERS are tables for `saltus personalize`. Each user's newest 30 items are the test, and a history
is the items just before those. Prompts have no profile and no retrieved item. It resumes where it stopped.
"""

import argparse
import json
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import records
from filelock import FileLock
from intervals import difference, points

from saltus import files
from saltus.adapt import UserStore, add_history, pairs, personalize
from saltus.adapt.users.prompts import make_prompter
from saltus.adapt.users.reading import read_users
from saltus.adapt.users.recipe import Data
from saltus.adapt.users.records import User
from saltus.adapt.users.store import is_store, load_engine
from saltus.adapt.users.tasks import TASKS
from saltus.parts import parse_assignments

TESTED, STRANGERS = 30, 3
"""A user's test items, and how many other users' adapters are tried on them."""


def losses(store: UserStore, users: Sequence[User]) -> records.Row:
    """Return the loss of each user's test items, in nats a token, with each kind of adapter."""
    recipe = store.recipe({})
    engine, tests = load_engine(store.path, recipe), []
    for user in users:
        prompter = make_prompter(user, TASKS[store.card.task], recipe.prompt, engine.template)
        items = user.history[-TESTED:]
        tests.append([pairs.call_of(engine, prompter.prompt(i.input, 0, False), i.output) for i in items])

    def loss(number: int) -> list[float]:
        return [-float(answer.mean()) for answer in pairs.logprobs(engine, tests[number])]

    none, own, others = list(map(loss, range(len(users)))), [], np.zeros((len(users), TESTED))
    for number, user in enumerate(users):
        engine.restore(store.describe_user(store.find(user.id)).adapter)
        own.append(loss(number))
        for other in np.arange(number + 1, number + 1 + STRANGERS) % len(users):
            others[other] += np.divide(loss(other), STRANGERS)
    return {key: np.round(x, 4).tolist() for key, x in {"none": none, "own": own, "other": others}.items()}


def run(users: Sequence[User], size: int, changes: dict[str, Any], out: Path) -> records.Row:
    rows = (
        {"user": u.id, **i.model_dump(exclude={"id"})} for u in users for i in u.history[:-TESTED][-size:]
    )
    files.write_text(table := out / f"{size}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    with FileLock(out / "store.lock"):  # The sizes take turns with one shared adapter.
        if not is_store(out / "store"):
            personalize("oppu", changes | {"data.users": table}, out=out / "store", resume=True)
        add_history(out / "store", table, replace=True)
        return losses(UserStore(out / "store"), users)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("users", "others", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 50, 150])
    parser.add_argument("--set", action="append", default=[], help="change a key of the recipe")
    arguments = parser.parse_args()
    logging.getLogger("saltus").setLevel(logging.ERROR)
    users, out = read_users(arguments.users, Data()).users, arguments.out.resolve()
    if len(users) <= STRANGERS or min(len(user.history) for user in users) < TESTED + max(arguments.sizes):
        parser.error(f"give more than {STRANGERS} users, each with {TESTED} items more than the largest size")
    changes = {"data.others": arguments.others, "prompt.retrieved": 0, "profile.items": 0}
    changes |= parse_assignments(arguments.set)
    jobs = {str(size): partial(run, users, size, changes, out) for size in arguments.sizes}
    print(f"| Items | None | Another's | Own | Own less none | Own less another's |\n{'|---' * 6}|")
    for size, record in records.finish(out / "losses.jsonl", jobs).items():
        none, other, own = (np.array(record[key]) for key in ("none", "other", "own"))
        cells = [size, *(f"{x.mean():.3f}" for x in (none, other, own))]
        cells += [points(difference(own, x), "+", 1, 3) for x in (none, other)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
