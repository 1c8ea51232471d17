"""The bundled recipes."""

import tomllib
from pathlib import Path

BUNDLED = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
RETRIEVERS = {
    path.stem: path for path in sorted((Path(__file__).parent / "recipes/retriever").glob("*.toml"))
}
"""Those of `saltus retriever train`."""


def described() -> dict[str, dict[str, str]]:
    """The `[about]` table of each that has one."""
    paths = BUNDLED | RETRIEVERS
    recipes = {name: tomllib.loads(path.read_text(encoding="utf-8")) for name, path in paths.items()}
    return {name: recipe["about"] for name, recipe in recipes.items() if "about" in recipe}
