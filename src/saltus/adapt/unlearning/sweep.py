"""The second stage: how much of the task vector to apply."""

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
    strength: float
    forgetting: float
    utility_loss: float
    """The rise in loss, in nats a token, on the pairs to forget and on held-out pairs to keep."""


class TaskVector:
    """What training changed since `origin`."""

    def __init__(self, engine: Engine, origin: Mapping[str, Tensor], subtract: bool) -> None:
        self._engine, self._sign = engine, -1 if subtract else 1
        # A LoRA's product is scaled through one factor, which began at 0. Negating both would change nothing.
        self._parts = [
            (weight, origin[name], weight.detach() - origin[name])
            for name, weight in engine.parameters.items()
            if "lora_A" not in name
        ]

    @torch.no_grad()
    def apply(self, strength: float) -> None:
        for weight, origin, change in self._parts:
            weight.copy_(origin + self._sign * strength * change)
        self._engine.weights_changed()


def sweep(measure: Callable[[float], Point], settings: Choose) -> tuple[list[Point], Point]:
    """Every point tried, and of those within the limit, the one that forgets most."""
    points = {strength: measure(strength) for strength in sorted({0.0, *settings.strengths})}

    def best() -> Point:
        allowed = (p for p in points.values() if p.utility_loss <= settings.limit or not p.strength)
        return max((p for p in allowed if math.isfinite(p.forgetting)), key=lambda point: point.forgetting)

    for _ in range(settings.doublings):
        if (strength := 2 * best().strength) and best().strength == max(points):
            points[strength] = measure(strength)
    for _ in range(settings.bisections):
        if (higher := min((own for own in points if own > best().strength), default=None)) is not None:
            between = (best().strength + higher) / 2
            points[between] = measure(between)
    finite = (
        point for _, point in sorted(points.items()) if math.isfinite(point.forgetting + point.utility_loss)
    )
    return list(finite), best()


def picture(points: list[Point], chosen: Point, limit: float) -> str:
    # Far past the limit the model is wrecked, and those points would squeeze the others into a corner.
    shown = [
        p for at, p in enumerate(points) if at < 2 or points[at - 1].utility_loss <= 4 * limit or p == chosen
    ]
    marks = [f"{point.strength:.3g}" + " (chosen)" * (point == chosen) for point in shown]
    curve = Curve([p.utility_loss for p in shown], [p.forgetting for p in shown], marks=marks)
    return plot(
        {"each strength": curve, "the limit": Curve([limit, limit], [0, max(curve.y)])},
        "Forgetting: the rise in loss on the pairs to forget, in nats a token",
        "Utility lost: the rise in loss on held-out pairs to keep",
        (".2f", ".2f"),
    )
