"""Loading a model and choosing which of its weights train."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from saltus.engine.network import find_layers
from saltus.engine.settings import ModelSettings
from saltus.engine.vision import takes_images
from saltus.errors import SaltusError, describe
from saltus.extras import require

ADAPTER_CONFIG = "adapter_config.json"


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, present in available.items() if present)
    kind, colon, index = name.partition(":")
    if not available.get(kind) or (colon and not index.isdigit()):
        here = ", ".join(kind for kind, present in available.items() if present)
        raise SaltusError(f"engine.device = {name!r} is not on this machine; choose from auto, {here}")
    return torch.device(name)


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported() else torch.float32
    return getattr(torch, name)


@contextmanager
def quietly() -> Iterator[None]:
    """Without the bars that `transformers` draws for each load and save."""
    from transformers.utils import logging

    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _in_four_bits(dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    from transformers import BitsAndBytesConfig

    require("quantize", "bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"quantization_config": config, "device_map": {"": str(device)}}


def load_pretrained(
    name: str, dtype: torch.dtype, device: torch.device, quantize: bool, merge: bool = False
) -> tuple[Any, Any]:
    """The model and its tokenizer, from the hub or a folder, which with `merge` may be an adapter's."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    if (Path(name) / ADAPTER_CONFIG).is_file():
        if merge:
            return _merged(Path(name), dtype, device)
        raise SaltusError(
            f"model.name = {name!r} is an adapter; merge it into its model first (peft's merge_and_unload)"
        )
    options = _in_four_bits(dtype, device) if quantize else {}
    try:
        with quietly():
            tokenizer = load_tokenizer(name)
            sees = takes_images(AutoConfig.from_pretrained(name, trust_remote_code=False))
            loader: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
            model = loader.from_pretrained(name, dtype=dtype, trust_remote_code=False, **options)
    except Exception as error:  # The hub, the file system and the parsers each have errors of their own.
        raise SaltusError(
            f"cannot load the model {name!r}; check model.name and the network ({describe(error):.300})"
        ) from error
    for module in model.modules():
        # On some processors, bitsandbytes would repack the weights for a kernel that is meant for inference.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model, tokenizer


def _merged(folder: Path, dtype: torch.dtype, device: torch.device) -> tuple[Any, Any]:
    from peft import PeftModel

    try:
        base = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        model, tokenizer = load_pretrained(base, dtype, device, quantize=False)
        (folder / "adapter_model.safetensors").stat()  # Or peft would look for a pickle, and on the hub.
        if (folder / "tokenizer_config.json").is_file():
            tokenizer = load_tokenizer(str(folder))
        adapted: Any = PeftModel.from_pretrained(model, folder)
        return adapted.merge_and_unload(), tokenizer
    except SaltusError:
        raise
    except Exception as error:  # peft, safetensors and the parsers each have errors of their own.
        raise SaltusError(f"{folder} is damaged ({describe(error):.200}); copy it again") from error


def with_same_weights(model: Any, frozen_only: bool = False) -> Any:
    """A copy of the modules alone, or of them and the weights that train."""
    shared = [*(w for w in model.parameters() if not (frozen_only and w.requires_grad)), *model.buffers()]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared})


def make_trainable(model: Any, settings: ModelSettings, seed: int) -> tuple[Any, int]:
    """The model to save, which wraps `model` if it has an adapter, and how many low layers stay frozen."""
    layers = find_layers(model)
    if (settings.top_layers or 0) > len(layers):
        raise SaltusError(
            f"model.top_layers = {settings.top_layers}, but the model has only {len(layers)} layers"
        )
    trunk = len(layers) - settings.top_layers if settings.top_layers else 0
    trained = model
    if settings.top_layers or (settings.lora_rank and layers):
        trained = layers[trunk:]
    elif takes_images(model.config):  # The vision tower never trains.
        trained = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    if not settings.lora_rank:
        model.requires_grad_(False)
        trained.requires_grad_(True)
        return model, trunk

    from peft import get_peft_model
    from transformers.pytorch_utils import Conv1D

    inside = set(trained.modules()) - {model.get_output_embeddings()}
    targets = {
        name: m
        for name, m in model.named_modules()
        if m in inside and isinstance(m, torch.nn.Linear | Conv1D)
    }
    config = _adapter_config(settings, list(targets), any(isinstance(m, Conv1D) for m in targets.values()))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, config), trunk


def _adapter_config(settings: ModelSettings, targets: list[str], transposed: bool) -> Any:
    import peft

    kind, rank = settings.adapter, settings.lora_rank
    alpha: Any = settings.lora_alpha  # peft takes any number, though it declares an int.
    common: dict[str, Any] = {"task_type": "CAUSAL_LM", "target_modules": targets}
    if kind == "lokr":
        if transposed or settings.quantize:
            raise SaltusError("model.adapter = 'lokr' needs plain linear layers; for this model, use lora")
        return peft.LoKrConfig(r=rank, alpha=alpha, **common)
    common["fan_in_fan_out"] = transposed
    if kind == "ia3":
        return peft.IA3Config(feedforward_modules=[], **common)
    return peft.LoraConfig(r=rank, use_dora=kind == "dora", lora_alpha=alpha, **common)
