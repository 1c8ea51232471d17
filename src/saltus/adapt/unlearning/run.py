"""An unlearning run, from the source model to the saved model and its report."""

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
from saltus.adapt.unlearning.generated import generated_sets, teach
from saltus.adapt.unlearning.losses import tokenize, training_phase
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.adapt.unlearning.report import Unlearned, classify, evaluate_sets, relearn
from saltus.adapt.unlearning.sweep import Point, TaskVector, plot_sweep, sweep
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
"""The report is written last, so it always describes the model beside it."""


TAUGHT = "taught"
"""With `data.generated`, the folder of the model that was fine-tuned on the made-up pairs."""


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
    sets = _load_sets(settings, stored_digest(folder) if resume else None)
    source = _source_model(settings.model.name, folder)
    classifier = None
    if settings.report.classifier:
        classifier = parts.load(settings.report.classifier, {}, "classifier")
        # A faulty classifier should fail now, and not after the training.
        classify(classifier, sets.forget[0].question, sets.forget[0].answer)
    result, seed = folder.path / "model", derive(settings.seed, "weights")
    with running(folder, settings, resume, progress) as display:
        if settings.data.generated:
            if not (folder.path / TAUGHT).is_dir():
                display.say(f"Teaching {source} made-up facts, so that it has something to forget")
                teach(source, sets, settings, folder.path / TAUGHT)
                gc.collect()  # An engine has reference cycles, and the next needs its memory.
            source = str(folder.path / TAUGHT)
        display.say(f"Loading {source}")
        model = settings.model.model_copy(update={"name": source})
        engine = Engine.load(model, settings.engine, seed=seed, merge=True)
        display.say("Evaluating the original")
        before, replies_before = evaluate_sets(engine, sets, settings, classifier)
        points, chosen = _train_and_choose(engine, sets, settings, folder, display)
        files.remove(folder.path / REPORT)  # It would describe an earlier result.
        with writing(result), files.atomic(result) as scratch:
            engine.save_merged(scratch)
        files.write_text(folder.path / "sweep.svg", plot_sweep(points, chosen, settings.choose.limit))
        del engine
        gc.collect()

        display.say("Evaluating the saved model, and testing how quickly it relearns")
        engine = Engine.load(model.model_copy(update={"name": str(result)}), settings.engine, seed=seed)
        after, replies_after = evaluate_sets(engine, sets, settings, classifier)
        relearning = relearn(engine, sets, settings)
        report = Unlearned(str(result), chosen.strength, points, before, after, relearning)
        files.write_json(folder.path / "replies.json", {"before": replies_before, "after": replies_after})
        files.write_json(folder.path / REPORT, asdict(report))
    if after["keep, test"].get("ROUGE-L", 0) < before["keep, test"].get("ROUGE-L", 0) / 2:
        log.warning("replies to the pairs to keep are much worse, whatever their loss; read replies.json")
    if not chosen.strength:
        log.warning("no strength forgets anything within choose.limit, so the result equals the original")
    elif chosen == points[-1]:
        log.warning("the greatest strength is within the limit; choose.doublings could go higher")
    return report


def _load_sets(settings: UnlearningRecipe, stored: str | None) -> Sets:
    """Split the data. A resumed run keeps the splits that it began with, whose digest is `stored`."""
    if settings.data.generated:
        return generated_sets(settings.data, settings.seed)
    if stored:
        with suppress(SaltusError):  # The reader below names the fault.
            earlier = read_first_release_sets(settings.data, settings.seed)
            if _digest(earlier) == stored:
                return earlier
    return read_sets(settings.data, settings.seed)


def _digest(sets: Sets) -> str:
    return f"{wide(sets):x}"


def _train_and_choose(
    engine: Engine, sets: Sets, settings: UnlearningRecipe, folder: RunFolder, display: Display
) -> tuple[list[Point], Point]:
    """Train the task vector and sweep its strength. The engine is left at the chosen one."""
    datasets = tokenize(engine, sets.forget), tokenize(engine, sets.choosing)
    original_losses = [pairs.mean_loss(engine, dataset) for dataset in datasets]
    origin = engine.keep_reference()
    phase = training_phase(engine, sets, settings.loss, settings.train, settings.seed)
    fit(engine.parameters, [phase], settings, folder, display, _digest(sets))
    vector = TaskVector(engine, origin, settings.train.subtract)

    def measure(strength: float) -> Point:
        if not strength:
            return Point(0.0, 0.0, 0.0)
        vector.apply(strength)
        rises = [
            pairs.mean_loss(engine, dataset) - loss
            for dataset, loss in zip(datasets, original_losses, strict=True)
        ]
        display.say(f"strength {strength:.3g}  forgetting {rises[0]:.3f}  utility lost {rises[1]:.3f}")
        return Point(strength, *rises)

    points, chosen = sweep(measure, settings.choose)
    vector.apply(chosen.strength)
    return points, chosen


def _source_model(name: str, out: RunFolder) -> str:
    """The model or adapter that `name` stands for. A run must be finished, and apart from `out`."""
    path = Path(name)
    if path.exists():
        target, source = out.path.resolve(), path.resolve()
        if target.is_relative_to(source) or source.is_relative_to(target):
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
