"""Playing test and validation tasks, and scoring them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from saltus import logs
from saltus.aio import run_sync
from saltus.envs.log import log_of
from saltus.errors import SaltusError
from saltus.recipe.schema import EvalSettings
from saltus.records import Episode, Task, as_text
from saltus.rollout import Arena, Attempt, Game, Tally
from saltus.rollout.arena import play_as, with_settings
from saltus.rollout.cut_offs import with_cut_off_penalty
from saltus.rollout.episodes import check_unbroken
from saltus.rollout.tally import tally
from saltus.seeds import derive, wide
from saltus.train.likelihood import score_log
from saltus.train.tasks import Tasks


def attempts_at(tasks: Sequence[Task], repeats: int = 1) -> list[Attempt]:
    """Plan the rollouts. A task's seed comes from its id, so all runs and checkpoints get the same ones."""
    return [
        Attempt(task, derive("held out", task.id), f"{task.id}#{number + 1}" if number else task.id)
        for task in tasks
        for number in range(repeats)
    ]


def play_held_out(
    arena: Arena,
    tasks: Sequence[Task],
    settings: EvalSettings,
    equip: Callable[[Sequence[Attempt]], Sequence[Attempt]] = list,
) -> list[Episode]:
    """Play evaluation episodes. `equip` adds what the source gives the agent, such as instructions."""
    if log := log_of(arena.make_env):
        if not arena.has_engine:
            raise SaltusError("a log is tested by the model's probabilities, which an endpoint does not give")
        return score_log(arena, log, tasks)
    arena = with_settings(arena, temperature=settings.temperature)
    return with_cut_off_penalty(arena.play(equip(attempts_at(tasks, settings.attempts))))


def opening_of(episode: Episode) -> int:
    """A hash of the episode's first prompt. With a new one, it cannot repeat a training episode."""
    first = episode.steps[0].observation if episode.steps else episode.final_observation
    return wide(episode.system, as_text(first or ""))


def with_openings(known: Iterable[int], episodes: Iterable[Episode]) -> list[int]:
    return sorted({*known, *(opening_of(episode) for episode in episodes if episode.steps)})


def stored_openings(run: Path) -> list[int]:
    """The first prompts' hashes, for the training episodes that a run's folder still has."""
    return with_openings((), chain.from_iterable(map(logs.read, run.glob("episodes/update-*.jsonl"))))


def score(
    episodes: Sequence[Episode],
    settings: EvalSettings,
    tasks: Tasks,
    trained_on: Collection[int] = (),
    doing_nothing: float | None = None,
) -> Tally:
    """Tally an evaluation. `trained_on` has the hashes of training's first prompts. An outage is an error."""
    check_unbroken(episodes, but="unscored")
    known = {key for episode in episodes for key in episode.metadata}
    if missing := [key for key in settings.by if key not in known]:
        raise SaltusError(f"eval.by: no task has the detail {missing[0]!r}, only {sorted(known)}")
    seen = set(trained_on)
    return replace(
        tally(episodes, settings.attempts, settings.by, len({e.task_id for e in episodes})),
        doing_nothing=doing_nothing,
        seen_in_training=sum(opening_of(episode) in seen for episode in episodes) if seen else None,
        only_seeds=tasks.only_seeds,
    )


def idle_success(arena: Arena, tasks: Tasks, held_out: Sequence[Task]) -> float | None:
    """How often the environment's `idle_action`, given again and again, passes for a success."""

    async def idle(game: Game) -> None:
        while not game.done:
            await game.step(game.host.env.idle_action)

    if not tasks.can_idle:
        return None
    played = run_sync(play_as(idle, attempts_at(held_out), arena))
    check_unbroken(played, but="unscored")
    return tally(played).success
