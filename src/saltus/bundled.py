"""The bundled recipes."""

import tomllib
from pathlib import Path


def _recipes(*folders: str) -> dict[str, Path]:
    root = Path(__file__).parent / "recipes"
    return {path.stem: path for folder in folders for path in sorted((root / folder).glob("*.toml"))}


BUNDLED = _recipes(".")
FOR_COMMANDS = _recipes("personalize", "retriever", "unlearn")
"""Those of other commands than `train` and `evolve`. A folder is named after its command."""


def described() -> dict[str, dict[str, str]]:
    """The `[about]` table of each that has one."""
    paths = BUNDLED | FOR_COMMANDS
    recipes = {name: tomllib.loads(path.read_text(encoding="utf-8")) for name, path in paths.items()}
    return {name: recipe["about"] for name, recipe in recipes.items() if "about" in recipe}
