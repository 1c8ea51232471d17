"""Sending metrics to TensorBoard or Weights & Biases, when the recipe asks."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from saltus import credentials
from saltus.errors import SaltusError, describe
from saltus.extras import require
from saltus.recipe import variables
from saltus.recipe.schema import OutputSettings, Recipe
from saltus.seeds import wide

log = logging.getLogger("saltus")

Send = Callable[[dict[str, float], int], None]


def check_trackers(settings: OutputSettings) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name):
            require(name, name)


class Trackers:
    """metrics.jsonl is the record. So once they have started, a tracker's failure only drops that tracker."""

    def __init__(self, recipe: Recipe, folder: Path, update: int) -> None:
        self._recipe, self._folder, self._update = recipe, folder, update
        self._senders: dict[str, Send] = {}
        self._open = ExitStack()

    def __enter__(self) -> Self:
        for name, start in {"tensorboard": self._tensorboard, "wandb": self._wandb}.items():
            if getattr(self._recipe.output, name):
                try:
                    self._senders[name] = start()
                except Exception as error:
                    self._open.close()
                    raise SaltusError(f"output.{name} could not start ({describe(error):.300})") from error
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def send(self, section: str, metrics: Mapping[str, Any], update: int) -> None:
        numbers = {
            credentials.scrub(f"{section}/{key}"): value
            for key, value in metrics.items()
            if isinstance(value, int | float)
        }
        for name, send in list(self._senders.items()):
            try:
                send(numbers, update)
            except Exception as error:
                log.warning("%s gets no more metrics (%s)", name, describe(error))
                del self._senders[name]

    def _tensorboard(self) -> Send:
        from torch.utils.tensorboard import SummaryWriter

        # Updates after the checkpoint will be done again, so their first results are withdrawn.
        writer = SummaryWriter(
            str(self._folder / "tensorboard"), purge_step=self._update + 1 if self._update else None
        )
        self._open.callback(writer.close)

        def send(numbers: dict[str, float], update: int) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, update)

        return send

    def _wandb(self) -> Send:
        import wandb

        # Kept in the folder, so that a resumed run goes on in the same chart.
        if not (marker := self._folder / "wandb-id").exists() or not self._update:
            marker.write_text(f"{wide(self._folder.resolve(), time.time_ns()):016x}")
        run = wandb.init(
            project=self._recipe.output.wandb,
            name=self._folder.resolve().name,
            id=marker.read_text(),
            resume="allow",
            dir=self._folder,
            config=variables.comparable(self._recipe.model_dump(mode="json")),
            # Its metadata has the command line, and its copy of the code has the recipe's file.
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=True, save_code=False),
        )
        self._open.callback(run.finish)
        run.define_metric("*", step_metric="update")  # Its own step may not go back, as a resumed run does.
        return lambda numbers, update: run.log({**numbers, "update": update})
