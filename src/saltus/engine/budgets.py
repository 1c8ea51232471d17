"""How many tokens fit: the first guess, and what to give up when memory runs out."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from saltus.engine.cores import control_groups
from saltus.engine.network import Network
from saltus.engine.settings import EngineSettings
from saltus.errors import SaltusError

log = logging.getLogger("saltus")

CACHE_SHARE = 0.6
"""Of the memory that a GPU has left once the weights, their gradients and the optimiser are counted."""
PACKED_SHARE = 1 / 3
"""Of the free memory of a CPU, the most that a packed copy of the weights may take."""
SMALLEST_BATCH, GPU_BATCH = 64, 8192


@dataclass
class Budgets:
    cache_tokens: int
    batch_tokens: int

    @classmethod
    def choose(cls, settings: EngineSettings, network: Network) -> Self:
        if network.device.type != "cuda":
            # A CPU reaches its full rate on a few hundred rows, and more would only cost memory.
            batch_tokens = 256 if network.config.hidden_size > 256 else 4096
            return cls(settings.cache_tokens or 32768, settings.batch_tokens or batch_tokens)
        free = torch.cuda.mem_get_info(network.device)[0]
        return cls(
            settings.cache_tokens or tokens_that_fit(network, free), settings.batch_tokens or GPU_BATCH
        )

    def lower(self, least_cache: int = 0) -> None:
        """Ask for less after running out of memory. A reply in progress needs `least_cache` tokens."""
        before = self.cache_tokens, self.batch_tokens
        self.cache_tokens = min(self.cache_tokens, max(least_cache, self.cache_tokens * 3 // 4))
        self.batch_tokens = min(self.batch_tokens, max(SMALLEST_BATCH, self.batch_tokens // 2))
        if (self.cache_tokens, self.batch_tokens) == before:
            raise SaltusError(
                "out of memory even at the smallest budgets; try model.quantize, model.top_layers, "
                "a shorter rollout.context_tokens or a smaller model"
            )
        log.warning(
            "out of memory; trying again with engine.cache_tokens = %d and engine.batch_tokens = %d",
            self.cache_tokens,
            self.batch_tokens,
        )


def has_room_to_pack(network: Network) -> bool:
    """Whether a second copy of the weights would leave most of the free memory free."""
    weights = sum(weight.nbytes for weight in network.model.parameters())
    return weights <= PACKED_SHARE * available_memory()


def available_memory(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """In bytes: the machine's, or less if a container's limit leaves this process less."""
    amounts, used = [psutil.virtual_memory().available], psutil.Process().memory_info().rss
    for group in control_groups(membership):
        for file in (cgroups / group / "memory.max", cgroups / "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # No such file, or "max".
                amounts.append(int(file.read_text()) - used)
    return min(amounts)


def cache_bytes(config: Any, itemsize: int) -> int:
    """For one token."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return (2 * config.num_hidden_layers * heads * width + 2 * config.hidden_size) * itemsize


def tokens_that_fit(network: Network, free_bytes: int) -> int:
    per_token = cache_bytes(network.config, network.precision.itemsize)
    trained = sum(weight.nbytes for weight in network.model.parameters() if weight.requires_grad)
    # The cap keeps a small model from getting more nodes than any batch has.
    return min(2**20, max(1024, int(CACHE_SHARE * (free_bytes - 3 * trained)) // per_token))
