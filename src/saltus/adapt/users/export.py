"""A user's adapter, made to stand without the store."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from saltus import files

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def export_adapter(own: Path, shared: Path, merged: Path, base: str, out: Path) -> None:
    """A LoRA takes the shared one in, as further ranks. Any other kind gets a copy of the `merged` model."""
    out.mkdir()
    config, weights = json.loads((own / CONFIG).read_bytes()), load_file(own / WEIGHTS)
    if shared.is_dir() and config["peft_type"] == "LORA" and not config["use_dora"]:
        # The two have the same layers, rank and scale.
        theirs = load_file(shared / WEIGHTS)
        weights = {key: torch.cat([theirs[key], ours], int("lora_B" in key)) for key, ours in weights.items()}
        config |= {"r": 2 * config["r"], "lora_alpha": 2 * config["lora_alpha"]}
    elif merged.is_dir():
        shutil.copytree(merged, out / (base := merged.name))
    files.write_json(out / CONFIG, config | {"base_model_name_or_path": base})
    save_file(weights, out / WEIGHTS)
