"""The losses that came with methods of branching. Each scales the advantage, and then clips as PPO does."""

from typing import Annotated

from pydantic import Field

DualClip = Annotated[float, Field(gt=1)]
