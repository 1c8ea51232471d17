"""One row of the catalogue as a page of Markdown."""

import inspect
import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import tomli_w

from saltus import registry
from saltus.cli.method_parts import REQUIRED, PartUse, needs_of, parts_of, tables_of
from saltus.report.catalogue import SOURCES, Row


def page(row: Row) -> str:
    """The README, then what the method needs, its settings and parts, and a command that tries it."""
    blocks = [row.readme_text().strip() or f"# {row.name}\n\n{row.summary or ''}", *_facts(row)]
    if row.kind == "method" and row.command:
        blocks += _method(row)
    elif row.estimator:
        function = registry.load("credit", row.name)
        blocks += ["## Estimator", f'Choose it with `credit.method = "{row.name}"`.']
        blocks += [f"```text\n{inspect.getdoc(function) or ''}\n```", _settings(row.estimator.settings)]
    if row.try_arguments:
        blocks += ["## Try it", f"```sh\nsaltus {shlex.join(row.try_arguments)}\n```"]
    elif row.command:
        blocks += ["## Run it", f"`saltus {row.command}` takes `{row.name}` as its recipe."]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _facts(row: Row) -> Iterator[str]:
    source = f"`{row.source}`: it {SOURCES[row.source]}" if row.source in SOURCES else row.source
    facts = {
        "Reference": row.reference,
        "Source": source,
        "To run it needs": row.needs,
        "Not run": row.not_run,
    }
    lines = [f"- **{label}:** {text}" for label, text in facts.items() if text]
    if lines:
        yield from ("## About", "\n".join(lines))


def _method(row: Row) -> Iterator[str]:
    needs, uses = needs_of(row.name), parts_of(row.name)
    if needs:
        yield from ("## Needs", "\n".join(f"- `{word}`: {text}" for word, text in needs.items()))
    yield "## Settings"
    if row.command in ("train", "evolve"):
        yield f'In your recipe, `method = "{row.name}"` brings:'
    else:
        yield f"`saltus {row.command}` runs it with:"
    yield f"```toml\n{tomli_w.dumps(tables_of(row.name))}```"
    if uses:
        yield from ("## Parts", "Each setting is shown with its default, which the settings above replace.")
        for use in uses:
            yield from _part(use)


def _part(use: PartUse) -> Iterator[str]:
    yield f"### `[{use.table}]` {use.name}"
    description = inspect.getdoc(use.function)
    if description:
        yield f"```text\n{description}\n```"
    yield _settings(use.defaults)


def _settings(defaults: Mapping[str, Any]) -> str:
    def shown(key: str, default: Any) -> str:
        if default is REQUIRED or default is None:
            return f"`{key}` ({'required' if default is REQUIRED else 'not set'})"
        return f"`{key} = {json.dumps(default, default=str, ensure_ascii=False)}`"

    return ", ".join(shown(key, default) for key, default in defaults.items())
