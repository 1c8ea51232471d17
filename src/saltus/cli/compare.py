"""`saltus compare`"""

from pathlib import Path

from saltus.cli.options import Assignments, Repeated, TrustCode, names, variations
from saltus.cli.status import fail_if_broken
from saltus.credentials import scrub
from saltus.errors import SaltusError
from saltus.parts import parse_assignments


def compare(
    recipe_or_runs: list[str],
    /,
    *,
    methods: str = "",
    vary: Repeated = (),
    seeds: int | None = None,
    assignments: Assignments = (),
    out: Path | None = None,
    trust_code: TrustCode = False,
) -> None:
    """Train variants of a recipe on the same seeds and tasks, or compare runs that are finished.

    Parameters
    ----------
    recipe_or_runs
        A recipe; or, without --methods and --vary, folders of runs from any machine.
    methods
        Estimators alone, as in --methods grpo,rloo,./mine.py:late. All else stays as the recipe has it.
    vary
        A recipe key and its values, as in --vary train.learning_rate=1e-4,5e-4. May be repeated.
        --vary method=a,b compares whole methods, each with its agent, roles, stages and losses.
    seeds
        How many seeds, counted from the recipe's. By default, 3.
    assignments
        Change a recipe key for all variants. May be repeated.
    out
        The folder for the runs, the table and the plot. The same command resumes where it stopped.
    """
    import saltus.audit

    if not (methods or vary):
        if seeds is not None or assignments:
            raise SaltusError(
                "--seeds and --set are for training; say what to compare with --methods or --vary"
            )
        comparison = saltus.audit.merge(recipe_or_runs)
        if out:
            comparison.write(out)
    elif len(recipe_or_runs) > 1:
        raise SaltusError(
            "--methods and --vary take one recipe; merge other runs in a second command, without them"
        )
    else:
        comparison = saltus.audit.compare(
            recipe_or_runs[0],
            names(methods),
            vary=variations(vary),
            seeds=3 if seeds is None else seeds,
            changes=parse_assignments(assignments),
            out=out,
            trust_code=trust_code,
            progress=True,
        )
    print(scrub(str(comparison)))
    fail_if_broken(comparison.broken)
