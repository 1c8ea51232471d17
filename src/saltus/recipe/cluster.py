"""The `[cluster]` table: where environments, samplers and trainers run."""

import os
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.settings import Config


class ClusterSettings(Config):
    address: str | None = None
    """Of the user's Ray cluster. Without one, Ray is started here if it is needed."""
    env_workers: NonNegativeInt = 0
    """The number of processes that hold environments, each of them many."""
    samplers: NonNegativeInt = 0
    """The number of copies of Saltus's own engine that sample."""
    trainers: PositiveInt = 1
    """The number of FSDP2 ranks, the driver included."""
    cpus: NonNegativeFloat = 0.0
    """That Ray sets aside for each of those."""
    server: Literal["vllm", "sglang"] | None = None
    """An inference server that samples, in place of `samplers`."""
    urls: tuple[str, ...] = ()
    """The server's addresses, without `/v1`."""
    key_variable: str | None = None
    """The environment variable that holds the server's key."""
    sleep: bool = False
    """Whether the server gives up its memory except while sampling."""
    staleness: NonNegativeInt = 0
    """The policy lag: how many updates early a batch is begun."""
    max_gap: PositiveFloat = 0.2
    """The run stops if a sampler differs from the trainer by more than this, in nats a token."""
    patience: PositiveFloat = 300.0
    """Seconds to wait for a worker to start or answer, or for a server that is busy or out of reach."""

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
