"""`saltus unlearn`"""

import gc
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from saltus import files, parts
from saltus.adapt import pairs
from saltus.adapt.fitting import check_resumable, fit, plan_run, running, stored_digest
from saltus.adapt.unlearning.data import Sets, read_first_release_sets, read_sets
from saltus.adapt.unlearning.losses import first_stage
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.adapt.unlearning.report import Unlearned, calls_of, examine, relearn, verdict
from saltus.adapt.unlearning.sweep import Point, TaskVector, picture, sweep
from saltus.adapt.users.store import is_store
from saltus.engine import Engine
from saltus.errors import SaltusError
from saltus.seeds import derive, wide
from saltus.train.checkpoints import read_state, writing
from saltus.train.display import Display
from saltus.train.folder import RunFolder, run_named
from saltus.train.summary import read_summary

log = logging.getLogger("saltus")

REPORT = "report.json"
"""It is written last, and describes the model beside it."""


def unlearn(
    recipe: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Unlearned:
    """Train a task vector, choose its strength, and write a new model and a report.

    The arguments are those of `saltus.train.train`. `model.name` may also be an adapter or a run.
    """
    settings, folder = plan_run(UnlearningRecipe, recipe, changes, out, resume)
    check_resumable(folder, folder.path / "model", resume)
    sets = _sets(settings, stored_digest(folder) if resume else None)
    source = _source(settings.model.name, folder)
    classifier = parts.load(name, {}, "classifier") if (name := settings.report.classifier) else None
    if classifier:  # Its faults should not wait for the training.
        verdict(classifier, sets.forget[0].question, sets.forget[0].answer)
    result, seed = folder.path / "model", derive(settings.seed, "weights")
    with running(folder, settings, resume), Display(progress) as display:
        display.say(f"Loading {source}")
        model = settings.model.model_copy(update={"name": source})
        engine = Engine.load(model, settings.engine, seed=seed, merge=True)
        display.say("Examining the original")
        before, said_before = examine(engine, sets, settings, classifier)
        points, chosen = _train_and_choose(engine, sets, settings, folder, display)
        files.remove(folder.path / REPORT)  # It would describe an earlier result.
        with writing(result), files.atomic(result) as scratch:
            engine.save_merged(scratch)
        files.write_text(folder.path / "sweep.svg", picture(points, chosen, settings.choose.limit))
        del engine
        gc.collect()

        display.say("Examining the saved model, and teaching it again")
        engine = Engine.load(model.model_copy(update={"name": str(result)}), settings.engine, seed=seed)
        after, said_after = examine(engine, sets, settings, classifier)
        found = Unlearned(
            str(result), chosen.strength, points, before, after, relearn(engine, sets, settings)
        )
        files.write_json(folder.path / "replies.json", {"before": said_before, "after": said_after})
        files.write_json(folder.path / REPORT, asdict(found))
    if after["keep, test"].get("ROUGE-L", 0) < before["keep, test"].get("ROUGE-L", 0) / 2:
        log.warning("replies to the pairs to keep are much worse, whatever their loss; read replies.json")
    if not chosen.strength:
        log.warning("no strength forgets anything within choose.limit, so the result equals the original")
    elif chosen == points[-1]:
        log.warning("the greatest strength is within the limit; choose.doublings could go higher")
    return found


def _sets(settings: UnlearningRecipe, stored: str | None) -> Sets:
    """A resumed run holds out what it held out before. `stored` is the digest of that."""
    if stored:
        with suppress(SaltusError):  # The reader below names the fault.
            if _digest(earlier := read_first_release_sets(settings.data, settings.seed)) == stored:
                return earlier
    return read_sets(settings.data, settings.seed)


def _digest(sets: Sets) -> str:
    return f"{wide(sets):x}"


def _train_and_choose(
    engine: Engine, sets: Sets, settings: UnlearningRecipe, folder: RunFolder, display: Display
) -> tuple[list[Point], Point]:
    """It leaves the engine at the chosen strength."""
    calls = calls_of(engine, sets.forget), calls_of(engine, sets.choosing)
    original = [pairs.mean_loss(engine, own) for own in calls]
    origin = engine.keep_reference()
    phase = first_stage(engine, sets, settings.loss, settings.train, settings.seed)
    fit(engine.parameters, [phase], settings, folder, display, _digest(sets))
    vector = TaskVector(engine, origin, settings.train.subtract)

    def measure(strength: float) -> Point:
        if not strength:
            return Point(0.0, 0.0, 0.0)
        vector.apply(strength)
        rises = [pairs.mean_loss(engine, own) - was for own, was in zip(calls, original, strict=True)]
        display.say(f"strength {strength:.3g}  forgetting {rises[0]:.3f}  utility lost {rises[1]:.3f}")
        return Point(strength, *rises)

    points, chosen = sweep(measure, settings.choose)
    vector.apply(chosen.strength)
    return points, chosen


def _source(name: str, out: RunFolder) -> str:
    """A model's name or folder, or an adapter's."""
    if (path := Path(name)).exists():
        ours, theirs = out.path.resolve(), path.resolve()
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            raise SaltusError(f"--out {out.path} overlaps the source {name}; choose a folder apart from it")
    if not (run := run_named(name)):
        return name
    if (last := run.checkpoints.last()) and not is_store(path) and not _is_finished(run, last):
        raise SaltusError(f"{name} is not finished; finish it with --resume")
    for weights in (path / "adapter", path / "model"):
        if weights.is_dir():
            return str(weights)
    raise SaltusError(f"{name} is a run with no adapter or model yet; finish it with --resume")


def _is_finished(run: RunFolder, last: Path) -> bool:
    if run.summary.exists():
        return read_summary(run.summary).updates >= read_state(last).update
    return (run.path / REPORT).exists()
