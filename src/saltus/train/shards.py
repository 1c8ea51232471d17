"""Tensors that several ranks write in parts, and that any number of ranks can read.

This is PyTorch's distributed checkpoint in its safetensors layout, since its default one holds a pickle.
"""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

FOLDER = "trainers"


def save(tensors: dict[str, Tensor], folder: Path, group: Any) -> None:
    from torch.distributed import checkpoint

    writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    checkpoint.save(tensors, storage_writer=writer, process_group=group)  # type: ignore[attr-defined]


def load(tensors: dict[str, Tensor], folder: Path, group: Any = None) -> None:
    """Into `tensors`."""
    from torch.distributed import checkpoint

    if tensors:
        reader = checkpoint.HuggingFaceStorageReader(str(folder))
        try:
            checkpoint.load(tensors, storage_reader=reader, process_group=group, no_dist=group is None)  # type: ignore[attr-defined]
        except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]
            raise RuntimeError(str(error).splitlines()[-1]) from None


def keys_in(folder: Path) -> list[str]:
    keys = set()
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as saved:
            keys |= set(saved.keys())
    return sorted(keys)
