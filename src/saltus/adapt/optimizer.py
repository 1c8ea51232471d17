"""AdamW on named weights. It takes no step that is not finite."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from saltus.errors import SaltusError


class Optimizer:
    """`table` is the recipe's, for messages. `before_step` is called before weights change."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        table: str,
        weight_decay: float,
        before_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.weights, self.table, self.before_step = weights, table, before_step
        self.adam = torch.optim.AdamW(weights.values(), weight_decay=weight_decay, fused=True)

    def step(self, loss: float, rate: float, max_norm: float) -> dict[str, float]:
        """Clip the gradient that `loss` left, and apply it."""
        norm = float(torch.nn.utils.clip_grad_norm_(self.weights.values(), max_norm))
        if not math.isfinite(norm + loss):
            raise SaltusError(
                "the loss or its gradient is not finite, and was not applied; "
                f"lower {self.table}.learning_rate"
            )
        self.adam.param_groups[0]["lr"] = rate
        self.before_step()
        self.adam.step()
        return {"grad_norm": norm, "learning_rate": rate}

    def state(self) -> dict[str, Tensor]:
        """Each tensor is named `kind/weight`."""
        return {
            f"{kind}/{name}": own.contiguous()
            for name, weight in self.weights.items()
            for kind, own in self.adam.state.get(weight, {}).items()
        }

    def take_state(self, state: Mapping[str, Tensor]) -> None:
        places = {name: at for at, name in enumerate(self.weights)}
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in state.items():
            kind, _, name = key.partition("/")
            moments[places[name]][kind] = value.clone()
        self.adam.load_state_dict({**self.adam.state_dict(), "state": moments})
