"""What an agent, a rule for forks or a selection says of itself."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def marked(**facts: object) -> Callable[[Function], Function]:
    """Set attributes, as a part that is a class would have them.

    One of them is `check`: a function that sees each recipe that names the part, before any model loads.
    """

    def mark(function: Function) -> Function:
        vars(function).update(facts)
        return function

    return mark
