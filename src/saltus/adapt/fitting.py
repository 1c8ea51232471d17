"""A small loop for training without episodes: phases of AdamW, with metrics, a checkpoint and resuming."""

import json
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import tomli_w
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from saltus import files
from saltus.bundled import BUNDLED, FOR_COMMANDS
from saltus.errors import SaltusError, unknown
from saltus.settings import Table
from saltus.train.checkpoints import reading, writing
from saltus.train.display import Display
from saltus.train.folder import LOCK, RunFolder
from saltus.train.interrupts import Interrupts, Stopped
from saltus.train.recipe import flatten, load_tables
from saltus.train.settings import FORMAT, About

log = logging.getLogger("saltus")

CHECKPOINT = "checkpoint.safetensors"
_ADJUSTABLE = re.compile(
    r"train\.(updates|epochs)|model\.date|profile\.base_url|(about|engine|output|choose|report|eval|serve)\..*"
)
Share = Annotated[float, Field(ge=0, le=1)]


class Steps(Table):
    """How the optimiser moves in one phase."""

    learning_rate: PositiveFloat = 2e-4
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Share = 0.05
    """The share of the phase over which the rate rises."""
    max_grad_norm: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0

    def rate(self, update: int, updates: int) -> float:
        """Updates count from 0. Neither the first nor the last has a rate of 0."""
        if update < (rising := int(self.warmup * updates)):
            return self.learning_rate * (update + 1) / (rising + 1)
        done = (update - rising) / (updates - rising)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.learning_rate * left[self.schedule]


class Output(Table):
    checkpoint_every: PositiveInt = 50


class Fitting(Table):
    """What the recipes of this package have in common."""

    paths: ClassVar[tuple[str, ...]] = ()
    """The keys that name files."""

    format: int = FORMAT
    about: About = About()
    seed: int = 0
    output: Output = Output()

    def check(self) -> None:
        """Refuse keys that do not go together."""


R = TypeVar("R", bound=Fitting)


def read_recipe(kind: type[R], name: str | Path, changes: Mapping[str, Any]) -> R:
    command = kind.model_fields["command"].default
    if not (name in BUNDLED | FOR_COMMANDS or Path(name).suffix or Path(name).exists()):
        own = (key for key, path in FOR_COMMANDS.items() if command.startswith(path.parent.name))
        raise unknown("recipe", str(name), own)
    recipe = load_tables(kind, name, changes, kind.paths)
    recipe.check()
    return recipe


@dataclass(frozen=True)
class Phase:
    name: str
    """That of its table in the recipe; or, if it has none, the key of its rate."""
    updates: int
    steps: Steps
    backward: Callable[[int], dict[str, float]]
    """Leaves the gradient for an update, which it alone determines, and gives metrics with a `loss`."""
    shown: tuple[str, ...] = ("loss",)
    changed: Callable[[], None] = lambda: None
    """Called whenever the weights have changed."""

    @property
    def rate_key(self) -> str:
        return self.name if "." in self.name else f"{self.name}.learning_rate"


def batch_at(update: int, size: int, count: int, seed: int) -> list[int]:
    """Which of `count` items an update takes. Each epoch is shuffled anew; its last batch may be short."""
    epoch, place = divmod(update, math.ceil(count / size))
    return _order(count, seed + epoch)[place * size : (place + 1) * size]


@lru_cache(maxsize=1)
def _order(count: int, seed: int) -> list[int]:
    return Random(seed).sample(range(count), count)


@contextmanager
def running(folder: RunFolder, recipe: Table, resume: bool) -> Iterator[None]:
    """Hold the folder for this recipe. A run that fails with nothing saved leaves it free for another try."""
    with folder.claim(resume):
        if folder.recipe.exists():
            stored = load_tables(type(recipe), folder.recipe, {})
            then, now = (dict(flatten(one.model_dump())) for one in (stored, recipe))
            for key in (key for key in now if then.get(key) != now[key] and not _ADJUSTABLE.fullmatch(key)):
                raise SaltusError(
                    f"{folder.path} was trained with {key} = {then.get(key)!r}, not {now[key]!r}; "
                    "give what its recipe.toml has, or choose another --out"
                )
        files.remove_partials(folder.path)
        folder.metrics.touch()  # First, since it marks the folder as a run.
        files.write_text(folder.recipe, tomli_w.dumps(recipe.model_dump(mode="json", exclude_none=True)))
        try:
            yield
        except BaseException:
            left = {path.name for path in folder.path.iterdir()} - {LOCK, folder.recipe.name}
            if left == {folder.metrics.name} and not folder.metrics.stat().st_size:
                folder.abandon()
            raise


def fit(
    weights: Mapping[str, Tensor],
    phases: Sequence[Phase],
    folder: RunFolder,
    output: Output,
    display: Display,
    data: str,
) -> None:
    """Train `weights`, from the folder's checkpoint if it has one. `data` is a digest of what they learn."""
    checkpoint = _Checkpoint(folder, weights, data)
    done, before = checkpoint.restore(), 0
    if done > (total := sum(phase.updates for phase in phases)):
        raise SaltusError(f"{folder.path} has done {done} updates, more than {total}; choose another --out")
    lines = folder.metrics.read_text(encoding="utf-8").splitlines(keepends=True)
    files.write_text(folder.metrics, "".join(lines[:done]))
    with Interrupts() as interrupts:
        for phase in phases:
            optimizer = _begin(weights, phase)
            if done > before:
                optimizer.load_state_dict(optimizer.state_dict() | {"state": checkpoint.moments(phase.name)})
            display.stage(phase.name, done - before, phase.updates)
            try:
                for update in range(done - before, phase.updates):
                    metrics = _gradient(phase, update, optimizer)
                    interrupts.hold()
                    optimizer.step()
                    phase.changed()
                    done += 1
                    with folder.metrics.open("a", encoding="utf-8") as file:
                        file.write(json.dumps({"update": done, "stage": phase.name, **metrics}) + "\n")
                    if done % output.checkpoint_every == 0 or update + 1 == phase.updates:
                        checkpoint.save(done, phase.name, optimizer)
                    interrupts.release()
                    news = "  ".join(f"{name} {metrics[name]:.4g}" for name in phase.shown)
                    display.advance(phase.name, news, update + 1, phase.updates)
            except Stopped:
                if done and not interrupts.held:
                    checkpoint.save(done, phase.name, optimizer)
                    log.info("Saved. To go on, run the same command with --resume")
                raise
            before += phase.updates


def descend(weights: Mapping[str, Tensor], phase: Phase) -> float:
    """A phase too short for a checkpoint. Gives its last loss."""
    optimizer, loss = _begin(weights, phase), math.nan
    for update in range(phase.updates):
        loss = _gradient(phase, update, optimizer)["loss"]
        optimizer.step()
        phase.changed()
    return loss


def _begin(weights: Mapping[str, Tensor], phase: Phase) -> torch.optim.Optimizer:
    phase.changed()
    return torch.optim.AdamW(weights.values(), weight_decay=phase.steps.weight_decay, fused=True)


def _gradient(phase: Phase, update: int, optimizer: torch.optim.Optimizer) -> dict[str, float]:
    began, [group] = time.monotonic(), optimizer.param_groups
    optimizer.zero_grad()
    try:
        metrics = phase.backward(update)
    except torch.OutOfMemoryError:
        raise SaltusError("out of memory; lower engine.batch_tokens, and add --resume") from None
    norm = float(torch.nn.utils.clip_grad_norm_(group["params"], phase.steps.max_grad_norm))
    if not math.isfinite(norm + metrics["loss"]):
        raise SaltusError(
            f"the loss or its gradient is not finite, and was not applied; lower {phase.rate_key}"
        )
    group["lr"] = phase.steps.rate(update, phase.updates)
    return metrics | {"grad_norm": norm, "learning_rate": group["lr"], "seconds": time.monotonic() - began}


class _Checkpoint:
    """One file, replaced whole: the weights that train, and the optimiser's moments for one phase."""

    def __init__(self, folder: RunFolder, weights: Mapping[str, Tensor], data: str) -> None:
        self.path, self.weights, self.data = folder.path / CHECKPOINT, weights, data

    def save(self, done: int, phase: str, optimizer: torch.optim.Optimizer) -> None:
        tensors = {name: weight.detach().contiguous() for name, weight in self.weights.items()}
        for index, slots in optimizer.state_dict()["state"].items():
            tensors |= {f"{phase}/{index}/{slot}": value.contiguous() for slot, value in slots.items()}
        with writing(self.path), files.atomic(self.path) as scratch:
            save_file(tensors, scratch, {"format": str(FORMAT), "done": str(done), "data": self.data})

    @torch.no_grad()
    def restore(self) -> int:
        """Gives the number of updates done."""
        if not self.path.exists():
            return 0
        with reading(self.path), safe_open(self.path, "pt") as saved:
            notes = saved.metadata()
            if int(notes["format"]) > FORMAT:
                raise SaltusError(f"{self.path} is from a newer Saltus; upgrade to read it")
            if notes["data"] != self.data:
                raise SaltusError(f"the data has changed since {self.path} was saved; choose another --out")
            for name, weight in self.weights.items():
                weight.copy_(saved.get_tensor(name))
            return int(notes["done"])

    def moments(self, phase: str) -> dict[int, dict[str, Tensor]]:
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        with reading(self.path), safe_open(self.path, "pt") as saved:
            for key in filter(lambda key: key.startswith(f"{phase}/"), saved.keys()):
                _, index, slot = key.split("/")
                state[int(index)][slot] = saved.get_tensor(key).clone()
        return state
