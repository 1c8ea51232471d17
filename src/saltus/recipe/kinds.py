"""The kinds of part that a recipe names, and what is particular to binding each."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any, get_type_hints

from pydantic import NonNegativeInt, PositiveFloat

from saltus import credit, parts
from saltus.credit.estimators import checked_estimator
from saltus.errors import SaltusError
from saltus.objectives.objective import Term
from saltus.parts import Part
from saltus.recipe.bound import Bound, Folders
from saltus.rollout.prompting import WithPrompt
from saltus.settings import Config
from saltus.signals.computing import Signal
from saltus.signals.means import Means

SHARED = "shared"
"""As `critic.model`: the critic is a second adapter on the policy's base model."""


class BoundAgent(Bound):
    kind, inputs, default, common_keys = "agent", 2, "chat", ("instruction",)

    def __init__(self, table: Mapping[str, Any], folders: Folders | None = None, place: str = "") -> None:
        self.instruction: str = parts.check(table.get("instruction", ""), str, "agent.instruction")
        super().__init__(table, folders, place)
        if not inspect.iscoroutinefunction(self.part):
            raise SaltusError(f"{self} must be an `async def` function of (env, model)")

    def build(self) -> WithPrompt:
        """The agent, with the recipe's instruction put into its system prompt."""
        return WithPrompt(self, self.instruction)


class BoundSource(Bound):
    kind, default = "source", "rollouts"

    def __str__(self) -> str:
        """A forking rule's declaration counts as its source's."""
        rule = self["forks"].get("name") if isinstance(self.get("forks"), dict) else None
        return super().__str__() + (f" with the rule {rule}" if rule else "")


class BoundForks(Bound):
    kind, default = "forks", "least_certain"


class BoundSelection(Bound):
    kind, inputs, is_optional = "select", 2, True


class BoundSignal(Bound):
    """A function of the episodes and the means, or a class that is made once, from the means, to be one."""

    kind = "signals"

    @classmethod
    def inputs_of(cls, part: Part) -> int:
        return 1 if inspect.isclass(part) else 2

    def build(self, means: Means) -> Signal:
        try:
            return self(means) if inspect.isclass(self.part) else self
        except SaltusError as error:
            raise SaltusError(f"{self.place}: {error}") from error


class BoundSearch(Bound):
    kind, name_key, is_optional = "evolve", "method", True


class CriticSettings(Config):
    """The keys of `[critic]` that every critic takes."""

    model: str = SHARED
    learning_rate: PositiveFloat | None = None
    head_start: NonNegativeInt = 0
    """For this many updates only the critic trains."""


class BoundCritic(Bound):
    kind, is_optional, common_keys = "critic", True, tuple(CriticSettings.model_fields)

    def __init__(self, table: Mapping[str, Any], folders: Folders | None = None, place: str = "") -> None:
        super().__init__(table, folders, place)
        types = get_type_hints(CriticSettings, include_extras=True)
        given = {k: parts.check(table[k], types[k], f"critic.{k}") for k in self.common_keys if k in table}
        self.common = CriticSettings(**given)


class BoundEstimator(Bound):
    kind, default, name_key, common_keys = "credit", "lava", "method", ("keys",)

    def __init__(self, table: Mapping[str, Any], folders: Folders | None = None, place: str = "") -> None:
        super().__init__(table, folders, place)
        self.estimator = checked_estimator(self.name, self.part, self.settings, table.get("keys", ()))

    def __str__(self) -> str:
        return f"the estimator {self.name}"

    @cached_property
    def needs(self) -> frozenset[str]:
        return self._declared("needs") | ({"rewards"} if self.estimator.needs_reward else set())

    @classmethod
    def inputs_of(cls, part: Part) -> int:
        return credit.inputs_of(part)


class BoundTerm(Bound):
    kind, common_keys = "objective", ("weight",)

    def __init__(self, table: Mapping[str, Any], folders: Folders | None = None, place: str = "") -> None:
        self.weight: float = parts.check(table.get("weight", 1.0), float, f"{place}.weight")
        super().__init__({**table, "weight": self.weight}, folders, place)

    def build(self) -> Term:
        return Term(self.part, self.weight, self.settings)
