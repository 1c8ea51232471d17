"""Playing held-out tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from saltus import children, logs
from saltus.errors import SaltusError
from saltus.logs.writing import check_replaceable
from saltus.records import Episode, Task
from saltus.rollout import Arena, Attempt, Tally
from saltus.rollout.tally import tally
from saltus.seeds import derive
from saltus.train.checkpoints import read_state, reading
from saltus.train.display import Display
from saltus.train.folder import RunFolder, run_named
from saltus.train.recipe import load_recipe
from saltus.train.settings import Recipe
from saltus.train.setup import make_arena
from saltus.train.summary import read_summary
from saltus.train.tasks import Tasks


def play_held_out(arena: Arena, tasks: Sequence[Task], temperature: float) -> list[Episode]:
    """Each task once. Its seed comes from its id, so every run and every checkpoint meets the same games."""
    arena = replace(arena, settings=arena.settings.model_copy(update={"temperature": temperature}))
    return arena.play([Attempt(task, derive("held out", task.id), task.id) for task in tasks])


def evaluate(
    run_or_recipe: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    checkpoint: str | None = None,
    out: str | Path | None = None,
    progress: bool = False,
) -> Tally:
    """Play the test tasks with a run's trained weights, or with a recipe's untrained model.

    `checkpoint` is `best`, `last` or the name of one. The episodes are written to `out`, if given.
    """
    if out:
        check_replaceable(Path(out))
    with children.dismissed(), Display(progress) as display:
        recipe, arena, tasks = open_arena(run_or_recipe, changes, checkpoint, display)
        held_out = tasks.held_out("test", recipe.eval.tasks)
        display.doing("test")
        episodes = play_held_out(arena, held_out, recipe.eval.temperature)
    if out:
        logs.write(Path(out), episodes)
    return tally(episodes)


def open_arena(
    run_or_recipe: str | Path, changes: Mapping[str, Any] | None, checkpoint: str | None, display: Display
) -> tuple[Recipe, Arena, Tasks]:
    """A run's trained model, or a recipe's untrained one, in its environment."""
    recipe, weights = load_recipe(run_or_recipe, changes), None
    if folder := run_named(run_or_recipe):
        weights = _weights_of(folder, recipe, checkpoint)
        if not recipe.model.lora_rank:
            if recipe.model.name != load_recipe(folder.recipe).model.name:
                raise SaltusError(f"{weights} is a whole model, so model.name cannot be changed")
            whole = recipe.model.model_copy(update={"name": str(weights)})
            recipe = recipe.model_copy(update={"model": whole})
    elif checkpoint:
        raise SaltusError(f"--checkpoint needs a run folder, and {run_or_recipe} is a recipe")
    arena, tasks = make_arena(recipe, display)
    if weights and arena.engine.has_adapter:
        display.say(f"Loading {weights}")
        with reading(weights):
            arena.engine.restore(weights)
    return recipe, arena, tasks


def _weights_of(folder: RunFolder, recipe: Recipe, checkpoint: str | None) -> Path:
    if checkpoint:
        return folder.checkpoints.find(checkpoint)
    last = folder.checkpoints.last()
    if not folder.summary.exists() or (
        last and read_state(last).update > read_summary(folder.summary).updates
    ):
        raise SaltusError(f"{folder.path} is not finished; finish it with --resume, or use --checkpoint last")
    return folder.weights(recipe)
