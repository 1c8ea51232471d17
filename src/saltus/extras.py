"""Packages that only some parts need."""

import importlib.util
import re
import shlex
from contextlib import suppress
from importlib import metadata

from saltus.errors import SaltusError


def require(extra: str, *modules: str) -> None:
    """Refuse, with the install command, unless the modules can be imported. None of them is imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise SaltusError(f"this needs {module}, which is missing; {install_advice(extra)}")


def install_advice(extra: str) -> str:
    """Saltus is not on PyPI, so somebody who has no clone is given the extra's own packages."""
    in_clone = f"pip install '.[{extra}]' in a clone of Saltus"
    with suppress(metadata.PackageNotFoundError):  # As in an environment's own Python.
        saltus = metadata.distribution("saltus")
        lines = (re.fullmatch(rf"(.+?) ?; extra == .{extra}.", line) for line in saltus.requires or ())
        pip = "uv pip" if (saltus.read_text("INSTALLER") or "").strip() == "uv" else "pip"
        if packages := [line[1] for line in lines if line]:
            return f"run {pip} install {shlex.join(packages)} (or {in_clone})"
    return f"run {in_clone}"
