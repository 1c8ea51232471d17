"""The environment as an agent holds it: every move is recorded."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from saltus.envs.contract import (
    Environment,
    Observation,
    Outcome,
    as_details,
    as_observation,
    as_outcome,
    as_verdict,
)
from saltus.envs.host import EnvironmentFailure, Host
from saltus.envs.mix import Mix, unlabelled
from saltus.errors import SaltusError
from saltus.records import Call, Ending, Step, Task
from saltus.rollout.attempts import Attempt
from saltus.rollout.settings import RolloutSettings
from saltus.rollout.trails import CopyOf
from saltus.seeds import derive

T = TypeVar("T")


class EpisodeOver(Exception):
    """Unwinds an agent whose episode has met a limit or a failure."""


class Game:
    """An agent reads `task`, `instructions`, `observation` and `done`, and calls `step`."""

    def __init__(
        self, make_env: Callable[[], Environment], attempt: Attempt, settings: RolloutSettings
    ) -> None:
        self.attempt, self.settings, self.max_turns = attempt, settings, settings.max_turns
        if (fork := attempt.fork) and fork.turns:
            self.max_turns = min(self.max_turns, fork.step + fork.turns)
        # A copy, since the group's other episodes have the same task.
        self.task = Task(attempt.task.id, copy.deepcopy(attempt.task.data))
        self.details: dict[str, Any] = {}
        if isinstance(make_env, Mix):
            self.details["env"], self.task = unlabelled(self.task)
            make_env = make_env.members[self.details["env"]]
        self._restored = attempt.restored_from
        if fork and self._restored:
            make_env = CopyOf(self._restored.copies[fork.step])
        self.host = Host(make_env, settings.step_timeout)
        self.system: str | None = None
        """The first system prompt that the model was given."""
        self.instructions: str | None = None
        self.observation = Observation("")
        self.steps: list[Step] = []
        self.calls: list[Call] = []
        """Made since the last step."""
        self.thought = ""
        """What a model that leaves no calls said beside its action."""
        self.signals: dict[str, float] = {}
        """The agent's own, for the next step."""
        self.unplayed: str | None = None
        """The latest action that the model gave, or the agent sent, until a step records it."""
        self._requests = 0
        self._tools: tuple[Any, ...] = ()
        self.success = False
        self.ending: Ending | None = None
        self.error: str | None = None

    @property
    def done(self) -> bool:
        return self.ending is not None

    @property
    def recorded(self) -> Step | None:
        """In a fork, the parent's step, if its action is the one to take now."""
        fork, at = self.attempt.fork, len(self.steps)
        return fork.parent.steps[at] if fork and at < fork.step + fork.same_action else None

    async def start(self) -> None:
        """A group starts from one seed, and each member is then given a future of its own."""
        attempt, fork = self.attempt, self.attempt.fork
        if trail := self._restored:
            self.observation, self.instructions = trail.opening, trail.instructions
            self.details = copy.deepcopy(trail.details)
        else:
            await self._reset(derive(attempt.seed, fork.lineage[0].parent.id) if fork else attempt.own_seed)
        if trail := attempt.trail:
            trail.opening, trail.instructions = self.observation, self.instructions
            trail.details = copy.deepcopy(self.details)
        await self._follow_parent()
        await self._leave_copy()

    async def _reset(self, future: int) -> None:
        self.observation = await self.ask(as_observation, "reset", self.task, self.attempt.seed)
        await self._reseed(future)
        self.instructions = getattr(self.host.env, "instructions", None)
        if not isinstance(self.instructions, str | None):
            self.abort("error", f"the environment's instructions are a string, not {self.instructions!r:.80}")
        if self.host.has("details"):
            self.details |= await self.ask(as_details, "details")

    async def _leave_copy(self) -> None:
        trail, at = self.attempt.trail, len(self.steps)
        if trail and at >= self.attempt.steps_restored and not self.done and self.host.has("fork"):
            trail.copies[at] = await self.ask(lambda env: env, "fork")

    async def _reseed(self, seed: int) -> None:
        if self.host.has("reseed"):
            await self.ask(lambda _: None, "reseed", seed)

    async def _follow_parent(self) -> None:
        """Up to the fork, check that all is as it was. There, part from the parent's luck."""
        fork, at = self.attempt.fork, len(self.steps)
        if not fork or at > fork.step:
            return
        if not self._restored and getattr(self.host.env, "side_effects", False):
            raise SaltusError(
                "this needs episodes to be replayed, and the environment says side_effects = True"
            )
        then = fork.parent.steps[at]
        if self.done or (self.observation.content, self.observation.state) != (then.observation, then.state):
            raise self.divergence("the environment")
        heirs = [*(own.parent.id for own in fork.lineage[1:]), self.attempt.id]
        for own, heir in zip(fork.lineage, heirs, strict=True):
            if at == own.step:
                await self._reseed(derive(self.attempt.seed, heir))

    def divergence(self, culprit: str) -> SaltusError:
        return SaltusError(
            f"a replay of task {self.task.id!r} went another way at step {len(self.steps) + 1}: "
            f"{culprit} must do the same again, given the same seeds and inputs"
        )

    async def step(self, action: str) -> Outcome:
        if self.done:
            raise EpisodeOver
        if (recorded := self.recorded) and action != recorded.action:
            raise self.divergence("the agent")
        if self._restored and len(self.steps) < self.attempt.steps_restored:
            outcome = self._restored.outcomes[len(self.steps)]
        else:
            self.unplayed = action
            outcome = await self.ask(as_outcome, "step", action)
        if self.attempt.trail:
            self.attempt.trail.outcomes.append(outcome)
        self._record(action, outcome)
        assert isinstance(outcome.observation, Observation)
        self.observation = outcome.observation
        won = outcome.terminated and (outcome.reward or 0) > 0
        self.success = won if outcome.success is None else outcome.success
        if outcome.unscored:
            self.ending, self.error = "unscored", outcome.unscored
        elif outcome.terminated:
            self.ending = "finished"
        elif outcome.truncated or len(self.steps) >= self.max_turns:
            self.ending = "turn_limit"
        await self._follow_parent()
        await self._leave_copy()
        return outcome

    @property
    def awaits_verdict(self) -> bool:
        cut_short = self.attempt.fork and self.attempt.fork.turns and self.ending == "turn_limit"
        return self.host.has("verify") and bool(self.steps) and not self.error and not cut_short

    async def verify(self) -> None:
        """The environment's verdict on the whole episode is added to its last reward."""
        reward, self.success = await self.ask(as_verdict, "verify")
        self.steps[-1] = replace(last := self.steps[-1], reward=(last.reward or 0.0) + reward)

    def note_request(self, messages: Sequence[Mapping[str, Any]]) -> None:
        """The agent is about to ask its model."""
        if self.error:
            raise EpisodeOver
        self._requests += 1
        if self._requests > (most := self.settings.calls_per_turn):
            self.abort(
                "error", f"the agent made {most} calls and no `await env.step` (rollout.calls_per_turn)"
            )
        if self.system is None and messages and messages[0]["role"] == "system":
            self.system = messages[0]["content"]

    def forfeit(self, action: str, ending: Ending) -> None:
        """End with a move that never reaches the environment, and so earns nothing."""
        self._record(action, Outcome(self.observation, reward=0.0, valid=False))
        self.ending = ending

    def record_failure(self) -> None:
        """Keep the action on which the episode failed, with no reward, so that it can be blamed."""
        if self.ending in ("error", "timeout") and self.unplayed is not None:
            self._record(self.unplayed, Outcome(self.observation, reward=None))

    def abort(self, ending: Ending, error: str | None = None) -> NoReturn:
        # Noted before raising, so that an agent that catches everything cannot hide it.
        self.ending, self.error = ending, error
        raise EpisodeOver

    async def ask(self, read: Callable[[Any], T], method: str, *arguments: Any) -> T:
        """Call the environment, and check its answer with `read`."""
        try:
            return read(await self.host.call(method, *arguments))
        except EnvironmentFailure as failure:
            self.abort(failure.ending, str(failure))
        except (TypeError, ValueError) as fault:
            self.abort("error", f"the environment's {method} broke the contract: {fault}")

    def all_steps(self) -> tuple[Step, ...]:
        """Calls made after the last move count as part of it, so that none is dropped."""
        if self.calls and self.steps:
            return (*self.steps[:-1], replace(self.steps[-1], calls=(*self.steps[-1].calls, *self.calls)))
        return tuple(self.steps)

    def _record(self, action: str, outcome: Outcome) -> None:
        seen, calls, self.calls = self.observation, tuple(self.calls), []
        tools = tuple(seen.tools or ())
        changed, self._tools = tools != self._tools, tools
        self.steps.append(
            Step(
                seen.content,
                action,
                outcome.reward,
                seen.state,
                outcome.valid,
                seen.actor,
                {**self.signals, **outcome.signals} if self.signals else outcome.signals,
                calls,
                thought=self.thought,
                tools=tools if changed else None,
            )
        )
        self._requests, self.thought, self.signals, self.unplayed = 0, "", {}, None
