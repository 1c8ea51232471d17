"""Writes the generated pages of docs/reference/. Run it as `python tests/manual/reference.py`."""

import ast
import inspect
import json
import re
import textwrap
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from saltus import parts, registry
from saltus.adapt.retriever.recipe import RetrieverRecipe
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.adapt.users.recipe import UsersRecipe
from saltus.cli import app
from saltus.recipe.checks import GIVEN, PROVIDED
from saltus.recipe.kinds import BoundForks, BoundSignal, BoundTerm
from saltus.recipe.schema import PART_TABLES, Settings
from saltus.report import catalogue
from saltus.settings import Config

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docs/reference"
NOTICE = "Do not edit this page: `python tests/manual/reference.py` writes it from the code."
BINDERS = {binder.kind: binder for binder in (*PART_TABLES, BoundForks, BoundSignal, BoundTerm)}
OTHER_RECIPES = {
    "personalize train": UsersRecipe,
    "unlearn": UnlearningRecipe,
    "retriever train": RetrieverRecipe,
}


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([" ".join(cell.replace("|", r"\|").split()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def escaped(text):
    """Keep Markdown from reading a docstring's formulas and tags as markup. Code stays as it is."""
    return re.sub(r"(`[^`]*`|^ {4}.*)|[*<]", lambda match: match[1] or "\\" + match[0], text, flags=re.M)


def value(default):
    """Write a default as a recipe would. One that TOML cannot hold is left blank."""
    try:
        return "" if default in (None, "", (), [], {}) else f"`{json.dumps(default, ensure_ascii=False)}`"
    except TypeError:
        return ""


def link(name, path):
    return f"[`{name}`](../../{path.relative_to(ROOT).as_posix()})"


def methods_page():
    yield "# Methods"
    yield NOTICE
    yield (
        "`saltus methods` prints this list, and [the manual](../methods.md) says how to choose. A name links "
        "to its\nREADME or its recipe. The source says how closely it follows its authors:"
    )
    yield table(["Source", "Meaning"], catalogue.SOURCES.items())
    for topic, rows in groupby(catalogue.rows(), lambda row: row.topic):
        yield f"## {topic}"
        yield table(["Name", "What it is", "Source", "Use it in"], map(method_row, rows))


def method_row(row):
    entry = registry.entries().get(row.name)
    path = row.readme if row.kind == "method" else entry.path
    sentences = {"": row.summary, "Needs ": row.needs, "**Not run:** ": row.not_run}
    uses = [f"`saltus {row.command}`"] * bool(row.command) + ["`credit.method`"] * bool(row.estimator)
    return [
        link(row.name, path) if path else f"`{row.name}`",
        " ".join(f"{label}{escaped(text).rstrip('.')}." for label, text in sentences.items() if text),
        ": ".join(filter(None, [row.source, row.reference])),
        ", ".join(uses),
    ]


def parts_page():
    yield "# Parts"
    yield NOTICE
    yield (
        "Each heading is a kind of part, as `[provides]` spells it. A part's settings are keys of the table "
        "that\nnames it, and a method may give them other values than these defaults."
    )
    for kind in registry.KINDS:
        yield f"## {kind}"
        if kind in BINDERS and BINDERS[kind].common_keys:
            yield f"Every one also takes {', '.join(f'`{key}`' for key in BINDERS[kind].common_keys)}."
        for name in sorted(registry.provided(kind)):
            yield from part_section(kind, name)
    yield "## Capabilities"
    yield "Parts [declare](../extending.md#say-what-a-part-needs) these, or words of their own."
    rows = [[f"`{name}`", "Saltus", text or "computed for a loss term"] for name, text in PROVIDED.items()]
    rows += [[f"`{name}`", "another part", text] for name, text in GIVEN.items()]
    yield table(["Capability", "Given by", "Meaning"], rows)


def part_section(kind, name):
    part = registry.load(kind, name)
    yield f"### `{name}`"
    yield escaped(inspect.cleandoc(part.__doc__ or ""))
    method = re.match(r"saltus\.methods\.(\w+)", registry.provided(kind)[name])
    if method:
        yield f"From the method {link(method[1], registry.entries()[method[1]].path.with_name('README.md'))}."
    if kind in BINDERS:
        parameters = parts.parameters(part, BINDERS[kind].inputs_of(part)).items()
        settings = [f"`{key}` {default_of(parameter.default)}".strip() for key, parameter in parameters]
        if settings:
            yield f"Settings: {', '.join(settings)}."


def default_of(default):
    shown = "required" if default is inspect.Parameter.empty else value(default)
    return shown and f"({shown})"


@cache
def field_docstrings(settings):
    """Read the string under each field, in a settings class and in its bases."""
    docstrings = {}
    for base in reversed(settings.__mro__):
        if issubclass(base, Config):
            body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
            for field, following in pairwise(body):
                if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                    docstrings[field.target.id] = following.value.value
    return docstrings


def key_rows(settings, prefix=""):
    for name, field in settings.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Config):
            yield from key_rows(field.annotation, f"{prefix}{name}.")
            continue
        meaning = escaped(field_docstrings(settings).get(name, ""))
        if settings is Settings and name in BINDERS:
            meaning = f"A table that names [a part](parts.md#{name}). {meaning}"
        annotations = (field.annotation, *get_args(field.annotation))
        options = [option for each in annotations if get_origin(each) is Literal for option in get_args(each)]
        if len(options) > 1:
            meaning += f" One of {', '.join(f'`{option}`' for option in options)}."
        yield [f"`{prefix}{name}`", "" if field.default_factory else value(field.default), meaning]


def keys_page():
    headings, rows = ["Key", "Default", "Meaning"], list(key_rows(Settings))
    yield "# Keys of recipes"
    yield NOTICE
    yield "Any recipe may also have `extends`. [The manual](../recipes.md) explains that, and `method`."
    yield "## `saltus train` and `saltus evolve`"
    yield table(headings, (row for row in rows if "." not in row[0]))
    for name, group in groupby((row for row in rows if "." in row[0]), lambda row: row[0].split(".")[0][1:]):
        yield f"### {name}"
        yield table(headings, group)
    for command, recipe in OTHER_RECIPES.items():
        shared = [
            name
            for name, field in recipe.model_fields.items()
            if name in Settings.model_fields and field.annotation is Settings.model_fields[name].annotation
        ]
        yield f"## `saltus {command}`"
        yield f"It has {', '.join(f'`{name}`' for name in shared)} as above, and these."
        yield table(
            headings, (row for row in key_rows(recipe) if row[0].strip("`").split(".")[0] not in shared)
        )


def commands_page():
    yield "# Commands"
    yield NOTICE
    yield from command_sections(app, "saltus")


def command_sections(group, words):
    for name in (name for name in group if not name.startswith("-")):
        command = group[name]
        if command.default_command:
            yield f"## `{words} {name}`"
            yield escaped(inspect.getdoc(command.default_command).partition("\n\nParameters\n")[0])
            arguments = command.assemble_argument_collection(parse_docstring=True)
            yield table(["Argument", "Default", "Meaning"], (argument_row(a) for a in arguments if a.show))
        yield from command_sections(command, f"{words} {name}")


def argument_row(argument):
    default = argument.field_info.default
    shown = "" if default is False else value(str(default) if isinstance(default, Path) else default)
    names = ", ".join(f"`{name}`" for name in argument.names)
    return [names, "required" if argument.required else shown, escaped(argument.parameter.help or "")]


PAGES = {"methods": methods_page, "parts": parts_page, "keys": keys_page, "commands": commands_page}


def text(page):
    return "\n\n".join(filter(None, PAGES[page]())) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        (FOLDER / f"{page}.md").write_text(text(page), encoding="utf-8")
