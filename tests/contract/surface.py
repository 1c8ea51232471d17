"""Everything that a user's program or recipe may rely on. Run this file to pin what has been added."""

import importlib
import inspect
import re
from pathlib import Path

import saltus
from saltus import parts, registry
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.adapt.users.recipe import UsersRecipe
from saltus.cli import app
from saltus.integrations import trl
from saltus.recipe.keys import known_keys
from saltus.recipe.kinds import BoundForks, BoundSignal, BoundTerm
from saltus.recipe.schema import PART_TABLES, Recipe

PINNED = Path(__file__).with_name("surface.txt")
PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()
PACKAGES = sorted(path.parent.name for path in Path(saltus.__file__).parent.glob("*/__init__.py"))


def rows(heading):
    """A table of docs/api.md: for each name in a first cell, the names in the second."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    cells = (line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `"))
    quoted = re.compile(r"`([\w.]+)`").findall
    return {name: quoted(second) for first, second in cells for name in quoted(first)}


YOURS, OURS = rows("Classes that you make"), rows("Classes that Saltus makes")


def exported():
    modules = map(importlib.import_module, ["saltus", *(f"saltus.{name}" for name in PACKAGES)])
    return {module.__name__: module.__all__ for module in modules if getattr(module, "__all__", None)}


def arguments(function):
    """With a place if it can be given by position, and `!` if it must be given."""
    found = [own for own in inspect.signature(function).parameters.values() if own.name != "self"]
    return [
        {own.VAR_POSITIONAL: "*", own.VAR_KEYWORD: "**"}.get(own.kind)
        or f"{at}:" * (own.kind != own.KEYWORD_ONLY) + own.name + "!" * (own.default is own.empty)
        for at, own in enumerate(found)
    ]


def python():
    for package, names in (exported() | {trl.__name__: trl.__all__}).items():
        yield package, names
        for name in names:
            thing = getattr(importlib.import_module(package), name)
            if inspect.isfunction(thing) or name in (*YOURS, "SaltusGRPOTrainer"):
                yield f"{package}.{name}()", arguments(thing)
            yield f"{package}.{name}", (members := (YOURS | OURS).get(name, []))
            for member in members:
                if inspect.isfunction(method := getattr(thing, member, None)):
                    yield f"{package}.{name}.{member}()", arguments(method)


def commands(group=app, words="saltus"):
    for name in (name for name in group if not name.startswith("-")):
        if group[name].default_command:
            found = group[name].assemble_argument_collection()
            yield f"{words} {name}", [flag for own in found for flag in own.names if flag != "*"]
        yield from commands(group[name], f"{words} {name}")


def recipes():
    yield "recipes", list(registry.recipes())
    for kind in (Recipe, RetrieverRecipe, UsersRecipe, UnlearningRecipe):
        yield f"keys of {kind.__name__}", list(known_keys(kind))
    for table in (*PART_TABLES, BoundForks, BoundTerm, BoundSignal):
        heading = "[source.forks]" if table is BoundForks else f"[{table.kind}]"
        yield heading, list(registry.provided(table.kind))
        for name in registry.provided(table.kind):
            part = registry.load(table.kind, name)
            yield f"{heading} {name}", list(parts.parameters(part, table.inputs_of(part)))


def present():
    return {(owner, item) for owner, items in (*python(), *commands(), *recipes()) for item in items}


def pinned():
    lines = (line.split(" -> ") for line in PINNED.read_text().splitlines())
    return {(owner, item) for owner, items in lines for item in items.split()}


if __name__ == "__main__":
    owners = {}
    for owner, item in sorted(pinned() | present()):
        owners.setdefault(owner, []).append(item)
    PINNED.write_text("".join(f"{owner} -> {' '.join(items)}\n" for owner, items in owners.items()))
