"""`saltus evolve`"""

from pathlib import Path

from saltus.cli.options import Assignments, Flag
from saltus.cli.status import fail_if_broken
from saltus.credentials import scrub
from saltus.parts import parse_assignments


def evolve(
    recipe: str, /, *, out: Path | None = None, assignments: Assignments = (), resume: Flag = False
) -> None:
    """Improve an instruction or a team of agents, with the weights frozen.

    Parameters
    ----------
    recipe
        A name from `saltus methods`, or the path of a TOML file.
    out
        The run folder. By default, a new one under runs/.
    assignments
        Change a recipe key, as in --set budget.calls=500. May be repeated.
    resume
        Resume the run in the folder. Its cached replies are not requested again.
    """
    import saltus.train

    changes = parse_assignments(assignments)
    result = saltus.train.evolve(recipe, changes, out=out, resume=resume, progress=True)
    print(scrub(str(result)))
    fail_if_broken(result.broken)
