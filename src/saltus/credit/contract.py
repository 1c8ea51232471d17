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


@dataclass(frozen=True, slots=True)
class Provenance:
    source: str
    reference: str
    check: Callable[..., object] | None
    signals: tuple[str, ...]
    reads_end: bool
    needs_reward: bool
    weighs: bool
    signal_settings: tuple[str, ...]


Function = TypeVar("Function", bound=Callable[..., Any])


def method(
    *,
    source: Source = "original",
    reference: str = "",
    check: Callable[..., object] | None = None,
    signals: Sequence[str] = (),
    reads_end: bool = False,
    needs_reward: bool = True,
    weighs: bool = False,
    signal_settings: Sequence[str] = (),
) -> Callable[[Function], Function]:
    """Say where an estimator comes from; docs/credit.md explains each `source`.

    `check(**settings)` refuses what no single annotation can, before any episode is played.
    `signals` names those that it reads. Training computes them, and an episode with a NaN in one is left out.
    `signal_settings` are those of its settings that may name one more.
    With `reads_end`, a warning counts the episodes that lack a final observation.
    Without `needs_reward` it gets episodes that have none too. `weighs` says that it gives weights for
    imitation, which an audit cannot judge as advantages.
    """

    def attach(function: Function) -> Function:
        vars(function)["provenance"] = Provenance(
            source, reference, check, tuple(signals), reads_end, needs_reward, weighs, tuple(signal_settings)
        )
        return function

    return attach


def provenance_of(function: Callable[..., Any]) -> Provenance | None:
    found = getattr(function, "provenance", None)
    return found if isinstance(found, Provenance) else None
