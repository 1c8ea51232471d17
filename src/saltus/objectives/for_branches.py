"""The type of a dual clip."""

from typing import Annotated

from pydantic import Field

DualClip = Annotated[float, Field(gt=1)]
