"""Running an advantage estimator inside another trainer, which takes advantages and nothing else."""

import copy
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from saltus import files, registry
from saltus.credit import Assignment, Context, Estimator
from saltus.engine.chat.template import Template
from saltus.errors import SaltusError
from saltus.logs.values import Malformed, as_object
from saltus.records import Call, Episode, Step

log = logging.getLogger("saltus")

STATE_FILE = "saltus_estimator.json"


@dataclass
class Creditor:
    """Runs an estimator for another trainer, and keeps its state between batches and in checkpoints."""

    estimator: Estimator
    state: dict[str, Any] = field(default_factory=dict)
    _warned: set[str] = field(default_factory=set)

    def prepare(self, episode: Episode, template: Template) -> Episode:
        """Add the signal `offsets`, which needs only a tokenizer. Refuse if one needs a model."""
        if "offsets" in self.estimator.signals:
            episode = replace(episode, steps=tuple(_with_offsets(step, template) for step in episode.steps))
        for name in self.estimator.signals:
            built_in = name != "offsets" and name.partition(".")[0] in registry.provided("signals")
            if built_in and not episode.broken and any(name not in step.signals for step in episode.steps):
                raise SaltusError(
                    f"{self.estimator.name} needs the signal {name!r}, which only `saltus train` computes; "
                    "choose another method, or have the environment give it in Outcome.signals"
                )
        return episode

    def assign(self, episodes: Sequence[Episode], progress: float, remember: bool = True) -> Assignment:
        """Estimate a batch's advantages. Without `remember`, the estimator's state is left unchanged."""
        state = self.state if remember else copy.deepcopy(self.state)
        assignment = self.estimator(episodes, Context(progress, state))
        for extra in ("weights", "clip_scales", "value_targets"):
            if any(credit and getattr(credit, extra) is not None for credit in assignment.credits):
                raise SaltusError(
                    f"{self.estimator.name} gives {extra}, which this trainer's loss cannot use; "
                    "choose another method, or use `saltus train`"
                )
        for note in assignment.notes:
            self.warn_once(note)
        return assignment

    def warn_once(self, note: str) -> None:
        if note not in self._warned:
            self._warned.add(note)
            log.warning(note)

    def save(self, checkpoint: Path) -> None:
        files.write_json(checkpoint / STATE_FILE, self.state)

    def restore(self, checkpoint: Path) -> None:
        path = checkpoint / STATE_FILE
        if not path.is_file():
            log.warning("%s has no %s, so the estimator starts with no memory", checkpoint, STATE_FILE)
            return
        try:
            self.state = as_object(json.loads(path.read_bytes()))
        except (ValueError, Malformed) as error:
            raise SaltusError(f"{path} is damaged ({error}); remove it to go on with no memory") from None


def _with_offsets(step: Step, template: Template) -> Step:
    def with_offsets(call: Call) -> Call:
        offsets = tuple(map(float, template.offsets(call)))
        return replace(call, signals={**call.signals, "offsets": offsets})

    return replace(step, calls=tuple(map(with_offsets, step.calls)))
