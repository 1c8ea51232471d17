"""What the recipes of `personalize`, `unlearn` and `retriever train` have in common."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, PlainSerializer, PositiveFloat, PositiveInt

from saltus import registry
from saltus.errors import SaltusError, unknown
from saltus.parts import flatten
from saltus.recipe import variables
from saltus.recipe.layers import is_bundled
from saltus.recipe.load import load_tables, say_run_is_meant
from saltus.recipe.schema import FORMAT, About
from saltus.recipe.trust import is_local
from saltus.settings import Config

Share = Annotated[float, Field(ge=0, le=1)]
File = Annotated[Path, PlainSerializer(str)]


class OptimizerSettings(Config):
    """The AdamW settings and learning-rate schedule of one phase."""

    learning_rate: PositiveFloat = 2e-4
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Share = 0.05
    """The fraction of the phase over which the learning rate rises."""
    max_grad_norm: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0

    def rate(self, update: int, updates: int) -> float:
        """The learning rate at an update, counted from 0. Neither the first nor the last has a rate of 0."""
        warmup_updates = int(self.warmup * updates)
        if update < warmup_updates:
            return self.learning_rate * (update + 1) / (warmup_updates + 1)
        progress = (update - warmup_updates) / (updates - warmup_updates)
        decay = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}
        return self.learning_rate * decay[self.schedule]


class Output(Config):
    checkpoint_every: PositiveInt = 50


class Fitting(Config):
    """The base of a recipe that trains on a data set."""

    paths: ClassVar[tuple[str, ...]] = ()
    """The keys that name files."""
    risky: ClassVar[tuple[str, ...]] = ()
    """The keys that name code to import, a secret to send, or a server that is sent private text."""

    format: int = FORMAT
    about: About = About()
    seed: int = 0
    output: Output = Output()

    def check(self) -> None:
        """Refuse keys that do not go together."""


R = TypeVar("R", bound=Fitting)


def read_recipe(kind: type[R], name: str | Path, changes: Mapping[str, Any]) -> R:
    """Read and check a bundled recipe, a file or a run folder, with `changes` applied."""
    command = kind.model_fields["command"].default
    if not (name in registry.entries() or Path(name).suffix or Path(name).exists()):
        raise unknown("recipe", str(name), registry.recipes(command))
    if name in registry.recipes(command) and not is_bundled(name):
        say_run_is_meant(Path(name).resolve())
    recipe = load_tables(kind, name, changes, kind.paths)
    recipe.check()
    return recipe


def check_registered(kind: str, name: str) -> None:
    """Refuse a part that no method provides. A file is not accepted, so a stranger's run imports none."""
    if name not in registry.provided(kind):
        raise unknown(registry.KINDS[kind], name, registry.provided(kind))


def check_trust(recipe: Fitting, name: str | Path, changes: Mapping[str, Any]) -> None:
    """Refuse a run folder's `risky` keys unless the user repeats them, since it may be a stranger's.

    Every variable that the recipe names must have been filled in by now.
    """
    for key, (variable, *_) in variables.named_in(recipe.model_dump()).items():
        if variable in os.environ and key in variables.borrowed(recipe.model_dump()):
            raise SaltusError(f"{name} reads {variable}; if you trust it, give {key} again with --set")
        raise variables.missing(key, variable)
    if is_bundled(name) or not Path(name).is_dir():
        return
    values, overrides = dict(flatten(recipe.model_dump())), dict(flatten(changes))
    for key in (key for key in recipe.risky if values[key] and key not in overrides):
        if not (key.endswith(".base_url") and is_local(values[key])):
            raise SaltusError(
                f"{name} sets {key}; if you trust its recipe.toml, give that key again with --set"
            )
