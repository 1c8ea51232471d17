"""Scaling a task vector, and searching for the strength that forgets most within the limit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from saltus.adapt.unlearning.recipe import Choose
from saltus.engine import Engine
from saltus.report.plot import Curve, plot


@dataclass(frozen=True)
class Point:
    """The effect of one strength."""

    strength: float
    forgetting: float
    """The rise in loss on the forget set, in nats a token."""
    utility_loss: float
    """The rise in loss on the validation split of the retain set."""


class TaskVector:
    """The difference between the trained weights and `origin`."""

    def __init__(self, engine: Engine, origin: Mapping[str, Tensor], subtract: bool) -> None:
        self._engine, self._sign = engine, -1 if subtract else 1
        # A LoRA's product is scaled through one factor, which began at 0. Negating both would change nothing.
        self._deltas = [
            (weight, origin[name], weight.detach() - origin[name])
            for name, weight in engine.parameters.items()
            if "lora_A" not in name
        ]

    @torch.no_grad()
    def apply(self, strength: float) -> None:
        for weight, origin, delta in self._deltas:
            weight.copy_(origin + self._sign * strength * delta)
        self._engine.weights_changed()


def sweep(measure: Callable[[float], Point], settings: Choose) -> tuple[list[Point], Point]:
    """Search the strengths. Returns every point tried, and the one that forgets most within the limit."""
    points = {strength: measure(strength) for strength in sorted({0.0, *settings.strengths})}

    def best() -> Point:
        allowed = (p for p in points.values() if p.utility_loss <= settings.limit or not p.strength)
        return max((p for p in allowed if math.isfinite(p.forgetting)), key=lambda point: point.forgetting)

    for _ in range(settings.doublings):
        strength = best().strength
        if strength and strength == max(points):
            points[2 * strength] = measure(2 * strength)
    for _ in range(settings.bisections):
        if higher := [strength for strength in points if strength > best().strength]:
            between = (best().strength + min(higher)) / 2
            points[between] = measure(between)
    finite = (
        point for _, point in sorted(points.items()) if math.isfinite(point.forgetting + point.utility_loss)
    )
    return list(finite), best()


def plot_sweep(points: list[Point], chosen: Point, limit: float) -> str:
    """An SVG of forgetting against lost utility."""
    # Far past the limit the model is wrecked, and those points would squeeze the others into a corner.
    shown = [
        p for i, p in enumerate(points) if i < 2 or points[i - 1].utility_loss <= 4 * limit or p == chosen
    ]
    marks = [f"{point.strength:.3g}" + " (chosen)" * (point == chosen) for point in shown]
    curve = Curve([p.utility_loss for p in shown], [p.forgetting for p in shown], marks=marks)
    return plot(
        {"each strength": curve, "the limit": Curve([limit, limit], [0, max(curve.y)])},
        "Forgetting: the rise in loss on the pairs to forget, in nats a token",
        "Utility lost: the rise in loss on held-out pairs to keep",
        (".2f", ".2f"),
    )
