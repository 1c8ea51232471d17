"""Broadcasting each step's advantage to its tokens, by a loss mask."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from saltus.credit.contract import Floats
from saltus.errors import SaltusError

if TYPE_CHECKING:
    from torch import Tensor


@overload
def spread(advantages: Sequence[Any], mask: "Tensor") -> "Tensor": ...
@overload
def spread(advantages: Sequence[Any], mask: NDArray[Any]) -> Floats: ...
def spread(advantages: Sequence[Any], mask: Any) -> Any:
    """Give the k-th run of ones in each row of `mask` that episode's k-th advantage, and the rest 0.

    `mask` has a row an episode, with 1 on the tokens that the model wrote. An array gives a float64 array,
    and a tensor gives a float32 tensor on the same device. A row with no ones is left at 0.
    """
    torch = sys.modules.get("torch")  # If it was never imported, this is no tensor.
    if torch and isinstance(mask, torch.Tensor):
        if mask.is_nested:
            raise SaltusError("the mask is a nested tensor; pad it first, with mask.to_padded_tensor(0)")
        values = _spread(advantages, mask.detach().cpu().float().numpy())
        return torch.as_tensor(values, dtype=torch.float32, device=mask.device)
    if not isinstance(mask, np.ndarray):
        raise SaltusError(f"the mask should be a NumPy array or a torch tensor, not {type(mask).__name__}")
    return _spread(advantages, mask)


def _spread(advantages: Sequence[Any], mask: NDArray[Any]) -> Floats:
    if mask.ndim != 2 or len(mask) != len(advantages):
        raise SaltusError(
            f"the mask has shape {mask.shape}; it needs a row for each of the {len(advantages)} episodes"
        )
    if not np.isin(mask, (0, 1)).all():
        raise SaltusError("the mask should hold only 1, for a token that the model wrote, and 0")
    result = np.zeros(mask.shape)
    for row, row_mask in enumerate(mask.astype(bool)):
        steps = _numbers(advantages[row], row)
        starts = np.diff(row_mask.astype(np.int8), prepend=0) == 1
        runs = int(starts.sum())
        if runs not in (0, len(steps)):
            raise SaltusError(
                f"row {row} of the mask has {runs} runs of ones, and its episode has {len(steps)} steps; "
                "make each step one run, with a 0 between steps, and cut no step off the row"
            )
        step_of_token = starts.cumsum() - 1
        result[row, row_mask] = steps[step_of_token[row_mask]]
    return result


def _numbers(advantages: Any, row: int) -> Floats:
    values = np.asarray(
        advantages.tolist() if hasattr(advantages, "tolist") else advantages, dtype=np.float64
    )
    if values.ndim != 1 or not np.isfinite(values).all():
        raise SaltusError(f"advantages[{row}] should be a list with a finite number for each step")
    return values
