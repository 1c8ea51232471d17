"""The `[cluster]` table: where environments, samplers and trainers run."""

import os
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.settings import Config


class ClusterSettings(Config):
    address: str | None = None
    """Of the user's Ray cluster. Without one, Ray is started here if it is needed."""
    env_workers: NonNegativeInt = 0
    samplers: NonNegativeInt = 0
    trainers: PositiveInt = 1
    cpus: NonNegativeFloat = 0.0
    """That Ray sets aside for each of those."""
    server: Literal["vllm", "sglang"] | None = None
    urls: tuple[str, ...] = ()
    key_variable: str | None = None
    sleep: bool = False
    staleness: NonNegativeInt = 0
    max_gap: PositiveFloat = 0.2
    patience: PositiveFloat = 300.0

    @property
    def ranks(self) -> int:
        return launched_ranks() or self.trainers

    @property
    def samples_elsewhere(self) -> bool:
        return bool(self.samplers or self.server)

    @property
    def needs_ray(self) -> bool:
        return bool(self.env_workers or self.samplers or (self.trainers > 1 and not launched_ranks()))


def launched_ranks() -> int:
    """How many processes `torchrun` started; 0 if it did not start this one."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0
