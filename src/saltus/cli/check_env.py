"""`saltus check-env`"""

import sys

from saltus.cli.options import Assignments
from saltus.credentials import scrub
from saltus.parts import parse_assignments


def check_env(env: str, /, *, assignments: Assignments = (), tasks: int = 8, attempts: int = 8) -> None:
    """Find what is wrong with an environment. A fault gives exit status 1, and advice does not.

    Parameters
    ----------
    env
        A built-in name, ./file.py:Class, or a recipe file.
    assignments
        Change a setting, as in --set size=5 or --set rollout.step_timeout=5. May be repeated.
    tasks
        How many training tasks to play.
    attempts
        How many random episodes to play on each task.
    """
    import saltus.audit

    changes = parse_assignments(assignments)
    checkup = saltus.audit.check_env(env, changes, tasks=tasks, attempts=attempts, progress=True)
    print(scrub(str(checkup)))
    if checkup.faults:
        sys.exit(1)
