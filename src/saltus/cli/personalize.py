"""`saltus personalize`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from saltus.cli.options import Assignments, Flag, Repeated
from saltus.parts import parse_assignments

personalize = App(name="personalize", help="Train, evaluate and manage a small adapter for each user.")
UserId = Annotated[str, Parameter(allow_leading_hyphen=True)]


@personalize.command
def train(
    recipe: str,
    /,
    *,
    users: Path | None = None,
    others: Path | None = None,
    out: Path | None = None,
    assignments: Assignments = (),
    resume: Flag = False,
) -> None:
    """Make a store: a shared adapter for the task, and then one for each user.

    Parameters
    ----------
    recipe
        A personalisation method from `saltus methods`, or the path of a TOML file.
    users
        A table of user, input, output and date, or a file of LaMP's.
    others
        Another such file, of other people, from whom the shared adapter learns the task.
    out
        The store. By default, a new folder under runs/.
    assignments
        Change a recipe key, as in --set model.adapter=ia3. May be repeated.
    resume
        Go on where it stopped.
    """
    from statistics import fmean

    from saltus import adapt

    data = {key: path for key, path in {"data.users": users, "data.others": others}.items() if path}
    store = adapt.personalize(
        recipe, data | parse_assignments(assignments), out=out, resume=resume, progress=True
    )
    listed = store.users()
    print(f"{store.path} has {len(listed)} users.")
    if trained := [user for user in listed if user.adapter]:
        seconds, size = fmean(user.seconds for user in trained), fmean(user.bytes for user in trained)
        print(f"The {len(trained)} adapters took {seconds:.1f} s and {size:,.0f} bytes each, on average.")


@personalize.command
def add(
    store: Path,
    file: Path,
    /,
    *,
    replace: Flag = False,
    restore: Repeated = (),
    assignments: Assignments = (),
) -> None:
    """Add history, and retrain just the users whose history changed.

    Parameters
    ----------
    store
        The folder that `train` made.
    file
        New rows, of known or new users. Those that the store already has are not added twice, and
        those that repeat a held-out query are left out.
    replace
        Drop the stored history of the file's users first. Their held-out queries stay.
    restore
        The id of a deleted user whose rows are to be read after all. May be repeated.
    assignments
        Change a key of [engine], how the file is read ([data]), or the profile's endpoint. May be repeated.
    """
    from saltus.adapt import add_history

    changes = parse_assignments(assignments)
    trained = add_history(store, file, changes, replace=replace, restore=restore, progress=True)
    print(f"Trained {len(trained)} users anew." if trained else "There is no new history.")


@personalize.command(name="eval")
def evaluate(
    store: Path,
    file: Path | None = None,
    /,
    *,
    out: Path | None = None,
    assignments: Assignments = (),
    as_json: Annotated[Flag, Parameter(name="--json")] = False,
) -> None:
    """Compare no personalisation, retrieval, profile, adapter and their combinations.

    Parameters
    ----------
    store
        The folder that `train` made.
    file
        Queries, in place of those that the store holds out.
    out
        A new folder for the replies, in LaMP's layout.
    assignments
        Change a key of [eval] or [engine], or prompt.retrieved. May be repeated.
    as_json
        Print a JSON object.
    """
    from saltus.adapt import evaluate_users

    scoreboard = evaluate_users(store, file, parse_assignments(assignments), out=out, progress=True)
    print(json.dumps(asdict(scoreboard)) if as_json else scoreboard)


@personalize.command(name="list")
def list_users(store: Path, /) -> None:
    """Print a line of JSON for each user, with the folder of their adapter."""
    from saltus.adapt import UserStore

    for user in UserStore(store).users():
        print(json.dumps(user._asdict(), default=str))


@personalize.command
def export(store: Path, user: UserId, /, *, out: Path) -> None:
    """Write a user's history, and a PEFT adapter that works without the store, to a new folder."""
    from saltus.adapt import UserStore

    UserStore(store).export(user, out)
    print(f"Wrote {out}")


@personalize.command
def delete(store: Path, user: UserId, /) -> None:
    """Remove a user's adapter, profile, history and queries, and say what remains elsewhere."""
    from saltus.adapt import UserStore

    opened = UserStore(store)
    opened.delete(user)
    print(f"Deleted {user!r}. The store keeps hashes of the id, so that no file brings them back.")
    print("Outside the store, remove these yourself:")
    for place in opened.copies_outside():
        print(f"  {place}")
