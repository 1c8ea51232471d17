"""The bundled recipes."""

import tomllib
from pathlib import Path

BUNDLED = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}


def described() -> dict[str, dict[str, str]]:
    """The `[about]` table of each that has one."""
    recipes = {name: tomllib.loads(path.read_text(encoding="utf-8")) for name, path in BUNDLED.items()}
    return {name: recipe["about"] for name, recipe in recipes.items() if "about" in recipe}
