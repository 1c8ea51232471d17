"""Playing held-out tasks, and scoring them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from saltus.envs.log import log_of
from saltus.errors import SaltusError
from saltus.loop import on_loop
from saltus.records import Episode, Task
from saltus.rollout import Arena, Attempt, Game, Tally
from saltus.rollout.episodes import play_as
from saltus.rollout.frozen import AnyArena, adjusted
from saltus.rollout.tally import tally
from saltus.seeds import derive
from saltus.train.likelihood import recall
from saltus.train.settings import EvalSettings
from saltus.train.tasks import Tasks


def attempts_at(tasks: Sequence[Task], repeats: int = 1) -> list[Attempt]:
    """A task's seed comes from its id, so every run and every checkpoint meets the same games."""
    return [
        Attempt(task, derive("held out", task.id), f"{task.id}#{number + 1}" if number else task.id)
        for task in tasks
        for number in range(repeats)
    ]


def play_held_out(
    arena: AnyArena,
    tasks: Sequence[Task],
    settings: EvalSettings,
    equip: Callable[[Sequence[Attempt]], Sequence[Attempt]] = list,
) -> list[Episode]:
    """`equip` adds what the source gives the agent."""
    if log := log_of(arena.make_env):
        if not isinstance(arena, Arena):
            raise SaltusError("a log is tested by the model's probabilities, which an endpoint does not give")
        return recall(arena, log, tasks)
    arena = adjusted(arena, temperature=settings.temperature)
    return arena.play(equip(attempts_at(tasks, settings.attempts)))


def score(episodes: Sequence[Episode], settings: EvalSettings, doing_nothing: float | None = None) -> Tally:
    known = {key for episode in episodes for key in episode.metadata}
    if missing := [key for key in settings.by if key not in known]:
        raise SaltusError(f"eval.by: no task has the detail {missing[0]!r}, only {sorted(known)}")
    return replace(tally(episodes, settings.attempts, settings.by), doing_nothing=doing_nothing)


def idle_success(arena: AnyArena, tasks: Tasks, held_out: Sequence[Task]) -> float | None:
    """How often the environment's `idle_action`, given again and again, passes for a success."""

    async def idle(game: Game) -> None:
        while not game.done:
            await game.step(game.host.env.idle_action)

    if not tasks.can_idle:
        return None
    played = play_as(idle, attempts_at(held_out), arena)
    return tally(on_loop(played)).success
