"""Tensors that several ranks write in parts, and that any number of ranks can read.

This is PyTorch's distributed checkpoint in its safetensors layout, since its default one holds a pickle.
"""

import warnings
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

FOLDER = "trainers"


def save(tensors: dict[str, Tensor], folder: Path, group: Any) -> None:
    from torch.distributed import checkpoint

    writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    checkpoint.save(tensors, storage_writer=writer, process_group=group)


def load(tensors: dict[str, Tensor], folder: Path, group: Any = None) -> None:
    """Read the shards into `tensors`, in place."""
    from torch.distributed import checkpoint

    if tensors:
        reader = checkpoint.HuggingFaceStorageReader(str(folder))
        try:
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # One rank needs no group.
            checkpoint.load(tensors, storage_reader=reader, process_group=group, no_dist=group is None)
        except checkpoint.CheckpointException as error:
            raise RuntimeError(str(error).splitlines()[-1]) from None


def keys_in(folder: Path) -> list[str]:
    keys, shards = set(), sorted(folder.glob("shard-*.safetensors"))
    if not shards or int(shards[-1].name.split("-")[1]) != len(shards):  # The reader would leave a gap at 0.
        raise ValueError(f"{folder} lacks a shard")
    for file in shards:
        with safe_open(file, "pt") as saved:
            keys |= set(saved.keys())
    return sorted(keys)
