"""Packages that only some parts need."""

import importlib.util

from saltus.errors import SaltusError


def require(extra: str, *modules: str) -> None:
    """Refuse, with the install command, unless the modules can be imported. None of them is imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise SaltusError(
                f"this needs {module}, which is missing; run pip install '.[{extra}]' in a clone of Saltus"
            )
