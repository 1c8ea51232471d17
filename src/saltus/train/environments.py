"""The `[env]` table: one environment, here or in processes of its own, or a mix of several."""

import inspect
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from saltus import envs, parts
from saltus.envs.mix import Mix
from saltus.envs.processes import CONCURRENCY, Isolated
from saltus.errors import SaltusError
from saltus.parts import Part
from saltus.train.slot import Folders, Slot

MIX, OUTSIDE = "mix", "outside"
BUILT_IN = {**envs.BUILT_IN, OUTSIDE: "saltus.serve.outside:Outside"}


def _mix(of: dict[str, dict[str, Any]]) -> None:
    """Gives a mix its one setting."""


def _elsewhere(**settings: Any) -> None:
    """Stands for a user's class that only its own Python can import."""


def _check_methods(kind: type, name: str) -> None:
    for required, given in {"reset": ("self", "task", "seed"), "step": ("self", "action")}.items():
        if not hasattr(kind, required):
            raise SaltusError(f"the environment {name} has no {required} method")
        if inspect.isfunction(method := inspect.getattr_static(kind, required, None)):
            try:
                inspect.signature(method, follow_wrapped=False).bind(*given)
            except TypeError:
                raise SaltusError(
                    f"the environment {name} has {required}{inspect.signature(method)}; "
                    f"it should be {required}({', '.join(given)})"
                ) from None


@dataclass(frozen=True)
class EnvSlot(Slot):
    def load(self, table: Mapping[str, Any]) -> tuple[Part, dict[str, Any]]:
        if table.get("python") and ":" in str(table.get(self.key)):
            return _elsewhere, {key: value for key, value in table.items() if key != self.key}
        return super().load(table)

    def resolve(self, table: Mapping[str, Any], folders: Folders | None = None) -> dict[str, Any]:
        resolved, kind = super().resolve(table, folders), self.load(table)[0]
        if inspect.isclass(kind):
            _check_methods(kind, table[self.key])
        for key, wanted in (("process", bool), ("weight", PositiveFloat)):
            if key in table:
                checked = parts.check(table[key], wanted, f"{self.table}.{key}")
                resolved[key] = checked if isinstance(table[key], str) else table[key]
        if python := parts.check(table.get("python"), str | None, f"{self.table}.python"):
            if resolved.get("process") is False:
                raise SaltusError(f"{self.table}.python needs a process, and {self.table}.process is false")
            if Path(python).name != python:  # Links are not followed, since a virtual environment's is one.
                folder = (folders or {}).get(f"{self.table}.python", Path())
                resolved["python"] = str(parts.path_from(folder, python).absolute())
        if table[self.key] == OUTSIDE and self._isolated(resolved):
            raise SaltusError(f"{self.table}: outside runs beside the model, and takes no process or python")
        if kind is _mix:
            if (
                not table["of"]
                or any("/" in label for label in table["of"])
                or table.keys() & set(self.beside)
            ):
                raise SaltusError("a mix has only tables like [env.of.lake], with no / in their labels")
            resolved["of"] = {label: slot.resolve(own, folders) for label, slot, own in self._members(table)}
        return resolved

    def bind(self, table: Mapping[str, Any], place: Callable[..., Part] | None = None) -> Part:
        """`place` puts it elsewhere, given its name, settings and Python, and whether it is isolated."""
        kind, given = self.load(table)
        if kind is _mix:
            members = {label: slot.bind(own, place) for label, slot, own in self._members(table)}
            return Mix(members, {label: own.get("weight", 1.0) for label, own in table["of"].items()})
        place = None if table[self.key] in (OUTSIDE, "log") else place
        if not (place or self._isolated(table)):
            return super().bind(table)
        if (python := table.get("python")) and not place and not shutil.which(python):
            raise SaltusError(f"{self.table}.python: there is no program {python}")
        # Our own Python checks the settings again, so that they need not be fit to send.
        settings = self._settings(kind, given) if python else self._own(given)
        name = str(self.built_in.get(table[self.key], table[self.key]))
        return (
            place(name, settings, python, self._isolated(table))
            if place
            else Isolated(name, settings, python)
        )

    def concurrency(self, table: Mapping[str, Any]) -> int | None:
        """How many instances should live at once, if the environment has a limit."""
        if (kind := self.load(table)[0]) is _mix:
            return min(filter(None, (s.concurrency(own) for _, s, own in self._members(table))), default=None)
        limit = getattr(kind, "concurrency", CONCURRENCY if self._isolated(table) else None)
        return self.hosting(table).get("concurrency", limit)

    def hosting(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """The `own_process`, `concurrency` and `step_timeout` that these settings call for, if any."""
        kind, given = self.load(table)
        hook = inspect.getattr_static(kind, "hosting", None)
        return dict(hook(self._own(given))) if isinstance(hook, staticmethod) else {}

    def has_outside(self, table: Mapping[str, Any]) -> bool:
        return any(
            own[self.key] == OUTSIDE for own in (table["of"].values() if table[self.key] == MIX else [table])
        )

    def _isolated(self, table: Mapping[str, Any]) -> bool:
        wish = self.hosting(table).get("own_process", getattr(self.load(table)[0], "own_process", False))
        return bool(table.get("python") or table.get("process", wish))

    def _members(self, table: Mapping[str, Any]) -> list[tuple[str, "EnvSlot", dict[str, Any]]]:
        slot = replace(self, built_in=BUILT_IN, beside=(*self.beside, "weight"))
        return [
            (label, replace(slot, table=f"env.of.{label}"), {"name": label, **own})
            for label, own in table["of"].items()
        ]


ENV = EnvSlot("env", "environment", {**BUILT_IN, MIX: _mix}, lambda part: 0, beside=("process", "python"))
