"""`saltus train`"""

from pathlib import Path

from saltus.cli.options import Assignments, Flag
from saltus.cli.status import fail_if_broken
from saltus.credentials import scrub
from saltus.parts import parse_assignments


def train(
    recipe: str,
    /,
    *,
    data: Path | None = None,
    out: Path | None = None,
    assignments: Assignments = (),
    resume: Flag = False,
    dry_run: Flag = False,
) -> None:
    """Train a model as a recipe says.

    Parameters
    ----------
    recipe
        A name from `saltus methods`, a built-in task such as lake, or the path of a TOML file.
    data
        A log or a file of preferences, in place of the recipe's environment, agent and warm-up.
    out
        The run folder. By default, a new one under runs/.
    assignments
        Change a recipe key, as in --set train.updates=20. May be repeated.
    resume
        Resume from the last checkpoint in the run folder.
    dry_run
        Check the recipe and estimate its memory, without loading any weights.
    """
    import saltus.train

    stored = {"env.name": "log", "env.file": str(data), "agent": None, "warmup": None} if data else {}
    changes = stored | parse_assignments(assignments)
    if dry_run:
        from saltus.train.loop import trainable
        from saltus.train.memory_estimate import estimate

        print(estimate(trainable(recipe, changes)))
    else:
        summary = saltus.train.train(recipe, changes, out=out, resume=resume, progress=True)
        print(scrub(str(summary)))
        fail_if_broken(summary.broken)
