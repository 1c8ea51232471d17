"""`saltus unlearn`"""

from pathlib import Path

from saltus.cli.options import Assignments, Flag
from saltus.parts import parse_assignments


def unlearn(
    model: str,
    /,
    *,
    forget: Path | None = None,
    keep: Path | None = None,
    method: str = "sku",
    out: Path | None = None,
    assignments: Assignments = (),
    resume: Flag = False,
) -> None:
    """Write a copy of a model in which some answers are suppressed, and report how well.

    Parameters
    ----------
    model
        A model's name or folder, an adapter, or a run. It is never changed.
    forget
        The forget set: a file of questions and answers, as JSON Lines, CSV or Parquet.
    keep
        The retain set: another such file, of what the model must go on knowing.
    method
        An unlearning method from `saltus methods`, or the path of a recipe.
    out
        The run folder. By default, a new one under runs/.
    assignments
        Change a recipe key, as in --set choose.limit=0.2. May be repeated.
    resume
        Go on from the checkpoint, or choose again under another limit.
    """
    from saltus import adapt

    source = str(Path(model).resolve()) if Path(model).exists() else model
    data = {key: path for key, path in {"data.forget": forget, "data.keep": keep}.items() if path}
    changes = {"model.name": source} | data | parse_assignments(assignments)
    print(adapt.unlearn(method, changes, out=out, resume=resume, progress=True))
