"""What an estimator is given, and what it gives back.

An estimator is a plain function, `f(group, **settings)`, or `f(episodes, context, **settings)` if it needs
the whole batch. For each episode it returns a `Credit`, a number for each step, or one number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

# Settings that several methods share.
Pool = Literal["episodes", "steps"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]

Source = Literal["vectors", "code", "paper", "description", "original"]


@dataclass(frozen=True, slots=True, eq=False)
class Credit:
    """What one episode earned. Every field has one entry a step."""

    advantages: Floats
    base: Floats | None = None
    """What the episode-level method alone gives."""
    matches: Ints | None = None
    """Steps of one group that have the same id were compared or merged."""
    token_advantages: Sequence[Floats | None] | None = None
    """Where not None, an advantage for each of the step's scored tokens, in call order."""
    value_targets: Sequence[Floats] | None = None
    """What a critic should have said at the step's scored tokens, or at the first few of them."""
    weights: Floats | None = None
    """How much the step counts in the loss."""
    clip_scales: Floats | None = None
    """What the widths of the objective's clip are multiplied by."""


@dataclass(slots=True)
class Context:
    """What an estimator may know beyond the batch."""

    progress: float = 0.0
    """From 0 at the start of training to 1 at its end."""
    state: dict[str, Any] = field(default_factory=dict)
    """The estimator's own memory, as JSON values. It is saved with each checkpoint."""


@dataclass(frozen=True, slots=True)
class Assignment:
    """The credit for a batch."""

    credits: list[Credit | None]
    """In the order of the episodes; None for one that is broken or has no usable reward."""
    metrics: dict[str, float]
    notes: list[str]
    """Warnings for the user, one line each."""


Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class method:
    """A decorator that says where an estimator comes from, and what it needs."""

    source: Source = "original"
    """docs/credit.md explains each."""
    reference: str = ""
    check: Callable[..., object] | None = None
    """Given the settings, it refuses what no single annotation can, before any episode is played."""
    signals: Sequence[str] = ()
    """Those that it reads. Training computes them, and an episode with a NaN in one is left out."""
    signal_settings: Sequence[str] = ()
    """Those of its settings that may name one more."""
    role_settings: Sequence[str] = ()
    """Those that name a role. A warning says if no call has it."""
    reads_end: bool = False
    """A warning counts the episodes that lack a final observation."""
    needs_reward: bool = True
    """If not, it gets episodes that have none too."""
    weighs: bool = False
    """It gives weights for imitation, which an audit cannot judge as advantages."""

    def __call__(self, function: Function) -> Function:
        vars(function)["provenance"] = self
        return function


def provenance_of(function: Callable[..., Any]) -> method:
    """What its decorator says, or else the defaults."""
    found = getattr(function, "provenance", None)
    return found if isinstance(found, method) else method()
