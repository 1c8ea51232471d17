"""The catalogue of methods and bundled recipes. It is read from TOML and estimators, so it needs no torch."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import saltus.credit
from saltus import parts, registry
from saltus.errors import SaltusError

Tables = dict[str, Any]
KINDS = ("method", "variant", "environment")
ENVIRONMENTS = "Environments"
"""The topic of a recipe that is there for its environment, even if it lies in a method's folder."""
SOURCES = {
    "vectors": "tests match the output of the authors' code",
    "code": "follows the authors' code",
    "paper": "follows the paper",
    "description": "follows an abstract or summaries, and we filled the gaps",
    "original": "is ours, or follows no one source",
}
"""What each value of `about.source` says about an implementation."""
_NOT_SETTINGS = ("about", "provides", "demo", "extends", "method", "command", "format")


@dataclass(frozen=True)
class Row:
    """A method, a bundled recipe, or an estimator that has no method of the same name."""

    name: str
    kind: Literal["method", "variant", "environment"]
    topic: str
    summary: str | None
    source: str | None
    reference: str | None
    needs: str | None
    """What it takes to run, besides a CPU and a plain install."""
    not_run: str | None
    command: str | None
    """The `saltus` command that takes the name. An estimator alone has none."""
    try_arguments: list[str] | None
    readme: Path | None
    estimator: saltus.credit.Listing | None
    """The estimator of the same name."""

    def as_json(self) -> Tables:
        plain = ("name", "kind", "topic", "summary", "source", "reference", "needs", "not_run")
        return {key: getattr(self, key) for key in plain} | {
            "page": str(self.readme or f"docs/{'methods' if self.kind == 'method' else 'environments'}.md"),
            "command": self.command,
            "estimator": self.estimator is not None,
            "settings": self.estimator.settings if self.estimator else {},
            "signals": self.estimator.signals if self.estimator else (),
            "try": self.try_arguments,
        }

    def readme_text(self) -> str:
        """The README of a method's folder. It is not about the folder's other recipes and estimators."""
        if self.readme and self.readme.parent.name == self.name:
            return self.readme.read_text(encoding="utf-8")
        return ""


def rows() -> list[Row]:
    """The whole catalogue by topic. Topics of `saltus train` come first, and larger before smaller ones."""
    estimators = {listing.name: listing for listing in saltus.credit.methods()}
    entries = [entry for entry in registry.entries().values() if entry.is_method or "about" in entry.tables]
    by_name = {entry.name: _recipe_row(entry, estimators.get(entry.name)) for entry in entries}
    lone = [
        _estimator_row(listing, by_name) for listing in estimators.values() if listing.name not in by_name
    ]
    catalogue = [*by_name.values(), *lone]

    def order(row: Row) -> tuple[int, bool, int, str, str]:
        commands = [other.command for other in catalogue if other.topic == row.topic]
        return KINDS.index(row.kind), "train" not in commands, -len(commands), row.topic, row.name

    return sorted(catalogue, key=order)


def search(catalogue: Iterable[Row], words: Sequence[str]) -> list[Row]:
    """The rows that mention every word: first by name, then in what is listed, then in the README."""
    wanted, matches = [_folded(word) for phrase in words for word in phrase.split()], []
    for row in catalogue:
        listed = " ".join(filter(None, [row.name, row.topic, row.summary, row.reference, row.needs]))
        for rank, text in enumerate(map(_folded, [row.name, listed, f"{listed} {row.readme_text()}"])):
            if all(word in text for word in wanted):
                matches.append((rank, row))
                break
    return [row for _, row in sorted(matches, key=lambda match: match[0])]


def _folded(text: str) -> str:
    """Lower case with no hyphens or underscores, so that M-GRPO finds m_grpo."""
    return text.casefold().replace("-", "").replace("_", "")


def method_tables(name: str) -> Tables:
    """The settings that a registered name and its ancestors write, without the demo. Others have none."""
    tables: Tables = {}
    seen = set()
    while name in registry.entries() and name not in seen:
        seen.add(name)
        written = registry.entries()[name].tables
        tables = parts.overlaid({key: written[key] for key in written if key not in _NOT_SETTINGS}, tables)
        name = str(written.get("method", written.get("extends")))
    return tables


def beyond_estimator(name: str) -> list[str]:
    """The tables of a method that its estimator alone would leave out, such as `objective`.

    Signals and their judge do not count, since a run computes those that its estimator reads.
    """
    return [table for table in method_tables(name) if table not in ("credit", "signals", "judge")]


def estimator_only_note(name: str) -> str | None:
    """For a command that can apply only estimators: a warning, if `name` is also a larger method.

    The name of a method that has no estimator of its own is refused.
    """
    if name in registry.entries() and name not in registry.provided("credit"):
        estimator = method_tables(name).get("credit", {}).get("method")
        hint = f"its estimator is {estimator}" if estimator else "`saltus methods` lists those"
        command = f"saltus {_command(registry.entries()[name])}"
        raise SaltusError(f"{name} is a recipe for `{command}`, and only an estimator applies here; {hint}")
    tables = ", ".join(f"[{table}]" for table in beyond_estimator(name))
    return f"Only the estimator of {name} applies here, and not the method's {tables}." if tables else None


def _command(entry: registry.Entry) -> str:
    return "evolve" if "evolve" in method_tables(entry.name) else entry.command


def _recipe_row(entry: registry.Entry, estimator: saltus.credit.Listing | None) -> Row:
    about = parts.check(entry.tables.get("about", {}), Tables, f"{entry.path}: about")
    texts = {
        key: parts.check(about.get(key), str | None, f"{entry.path}: about.{key}")
        for key in ("topic", "summary", "source", "reference", "needs", "not_run", "try")
    }
    try:
        arguments = shlex.split(texts["try"] or "")
    except ValueError as error:
        raise SaltusError(f"{entry.path}: about.try is no command line ({error})") from None
    is_variant = entry.path.with_name(registry.METHOD_FILE).exists() and texts["topic"] != ENVIRONMENTS
    readme = entry.path.with_name("README.md")
    return Row(
        name=entry.name,
        kind="method" if entry.is_method else "variant" if is_variant else "environment",
        topic=texts["topic"] or "Other",
        summary=texts["summary"] or (estimator.summary if estimator else None),
        source=texts["source"] or (estimator.source if estimator else None),
        reference=texts["reference"] or (estimator.reference if estimator else None) or None,
        needs=texts["needs"],
        not_run=texts["not_run"],
        command=_command(entry),
        try_arguments=arguments or None,
        readme=readme if readme.is_file() else None,
        estimator=estimator,
    )


def _estimator_row(estimator: saltus.credit.Listing, recipes: dict[str, Row]) -> Row:
    """A row for an estimator alone. Its topic and `try` are those of the plainest method that uses it."""
    row = Row(
        name=estimator.name,
        kind="method",
        topic="Other",
        summary=estimator.summary,
        source=estimator.source,
        reference=estimator.reference or None,
        needs="a recipe that names it as credit.method",
        not_run=None,
        command=None,
        try_arguments=None,
        readme=None,
        estimator=estimator,
    )
    users = [
        entry
        for entry in registry.entries().values()
        if entry.is_method and method_tables(entry.name).get("credit", {}).get("method") == estimator.name
    ]
    if not users:
        return row
    plainest = min(
        users, key=lambda entry: ("extends" in entry.tables, len(entry.tables.get("provides", ())))
    )
    user = recipes[plainest.name]
    return replace(
        row, topic=user.topic, needs=user.needs, try_arguments=user.try_arguments, readme=user.readme
    )
