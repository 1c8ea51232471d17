"""Other values for the weights that train, which a request can ask for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Adapter:
    """A value for each of `Engine.parameters`. Only requests with this very object share a pass."""

    name: str
    weights: Mapping[str, Tensor]


class Switch:
    """Puts an adapter's weights in the engine's place, without copying. Only the model's thread may."""

    def __init__(self, parameters: Mapping[str, Tensor], changed: Callable[[], None]) -> None:
        self._parameters, self._changed = parameters, changed
        self._present: Adapter | None = None
        self._own: Mapping[str, Tensor] = {}

    def to(self, adapter: Adapter | None) -> None:
        """`None` is the engine's own."""
        if adapter is self._present:
            return
        if self._present is None:
            self._own = {name: weight.data for name, weight in self._parameters.items()}
        self._present = adapter
        for name, weight in self._parameters.items():
            weight.data = (adapter.weights if adapter else self._own)[name]
        self._changed()  # Of the cache, only the frozen layers' part holds for another adapter.
