"""Groups of episodes, with the truth about each of their steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from saltus.aio import run_sync
from saltus.audit.agreement import NEGLIGIBLE
from saltus.audit.policies import AuditedPolicy, ModelPolicy, ReferencePolicy
from saltus.audit.truth import Truth, exact, sampled
from saltus.credit.calling import groups as groups_of
from saltus.envs import Environment, Transitions
from saltus.errors import SaltusError
from saltus.recipe.load import load_recipe
from saltus.recipe.schema import Recipe
from saltus.records import Episode, Task
from saltus.rollout import Attempt, Game, RolloutSettings
from saltus.rollout.episodes import check_any_works, check_unbroken, play_one
from saltus.seeds import derive
from saltus.train.display import Display
from saltus.train.evaluation import open_arena
from saltus.train.folder import run_named
from saltus.train.sources import base as rollouts
from saltus.train.stages import make_signals
from saltus.train.tasks import TaskOrder, load_tasks

PolicyName = Literal["auto", "reference", "model"]
TruthName = Literal["auto", "exact", "sampled"]

# How many groups to play, by whether the policy is a model, and whether the truth is exact.
DEFAULT_GROUPS = {(False, True): 400, (False, False): 32, (True, True): 32, (True, False): 8}


@dataclass(frozen=True)
class Evidence:
    groups: list[list[Episode]]
    truths: list[Truth]
    player: AuditedPolicy
    policy: str
    discount: float


@dataclass(frozen=True)
class _Features:
    """What an environment offers for one task."""

    has_choices: bool
    has_expert: bool
    is_stochastic: bool
    table: Transitions | None


def gather(
    run_or_recipe: str | Path,
    changes: Mapping[str, Any],
    signals: Mapping[str, Any],
    policy: PolicyName,
    skill: float,
    truth: TruthName,
    discount: float,
    groups: int | None,
    continuations: int,
    display: Display,
) -> Evidence:
    """Play groups of the recipe's training tasks, and find the true advantage of each step."""
    if not (0 <= skill < 1 and 0 <= discount <= 1 and continuations >= 2 and (groups is None or groups >= 2)):
        raise SaltusError(
            "--skill is from 0 to below 1, --discount from 0 to 1, --groups and --continuations from 2"
        )
    recipe = load_recipe(run_or_recipe, changes)
    make_env, settings = recipe.env.build(), recipe.rollout
    tasks = load_tasks(make_env, settings.step_timeout).splits["train"]
    features = _features(make_env, settings, tasks[0], 0)
    by_model = policy == "model" or (
        policy == "auto" and bool(run_named(run_or_recipe) or not features.has_choices)
    )
    is_exact = bool(features.table) and truth != "sampled" and (not by_model or _is_memoryless(recipe))
    if truth == "exact" and not is_exact:
        raise SaltusError(
            "an exact truth needs the environment's transitions(), and from a model, choices with "
            "agent.history = 0 and no reasoning"
        )

    player: AuditedPolicy
    if by_model:
        arena = open_arena(run_or_recipe, changes, None, display)[1]
        player, name = ModelPolicy(arena), recipe.model.name
    else:
        player = ReferencePolicy(make_env, settings, skill, display.played)
        name = (
            f"a policy that follows the expert {skill:.0%} of the time"
            if features.has_expert
            else "random play"
        )

    display.doing("playing")
    order = TaskOrder(tasks, derive(recipe.seed, "audit"))
    episodes = player.play(
        rollouts.plan_groups(
            order, range(groups or DEFAULT_GROUPS[by_model, is_exact]), settings.group_size, 0
        )
    )
    check_unbroken(episodes)
    check_any_works(episodes)
    if unrewarded := sum(episode.reward is None for episode in episodes):
        raise SaltusError(
            f"{unrewarded} of {len(episodes)} episodes have no step, or a step with no finite reward, "
            "and an audit needs them all; give 0 for a step that earns nothing"
        )
    if by_model:
        episodes, _ = make_signals(recipe, arena, tasks, signals)(episodes)
    grouped = [[episodes[i] for i in members] for members in groups_of(episodes)]
    by_id = {task.id: task for task in tasks}
    group_tasks = [by_id[group[0].task_id] for group in grouped]

    display.doing("the truth")
    if is_exact:
        truths = [
            _exact(*pair, player, make_env, settings, discount)
            for pair in zip(grouped, group_tasks, strict=True)
        ]
    else:
        truths = sampled(grouped, group_tasks, player, continuations, discount, features.is_stochastic)
    if not any(abs(true.advantages).max() > NEGLIGIBLE for true in truths):
        raise SaltusError(
            f"under {name} no step made a difference, so there is no credit to measure; "
            "audit a run that has had a warm-up, or give the environment an expert()"
        )
    return Evidence(grouped, truths, player, name, discount)


def _is_memoryless(recipe: Recipe) -> bool:
    plain = {"name": "chat", "history": 0, "reasoning_tokens": 0, "use_choices": True}
    return plain.items() <= recipe.agent.items()


def _exact(
    group: Sequence[Episode],
    task: Task,
    player: AuditedPolicy,
    make_env: Callable[[], Environment],
    settings: RolloutSettings,
    discount: float,
) -> Truth:
    table = _features(make_env, settings, task, group[0].seed or 0).table
    assert table
    return exact(group, table, player.probabilities(table.situations, group), settings.max_turns, discount)


def _features(
    make_env: Callable[[], Environment], settings: RolloutSettings, task: Task, seed: int
) -> _Features:
    results = []

    async def look(game: Game) -> None:
        has = game.host.has
        table = await game.ask(_as_table, "transitions") if has("transitions") else None
        results.append(_Features(bool(game.observation.choices), has("expert"), has("reseed"), table))

    episode = run_sync(play_one(Attempt(task, seed, "survey"), make_env, settings, look))
    if not results:
        raise SaltusError(str(episode.error))
    return results[0]


def _as_table(value: object) -> Transitions:
    if not isinstance(value, Transitions) or not value.situations:
        raise TypeError(f"transitions returns a saltus.envs.Transitions with situations, not {value!r:.80}")
    return value
