"""Loading a model and choosing which of its weights train."""

import copy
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


def load_pretrained(name: str, dtype: torch.dtype, device: torch.device, quantize: bool) -> tuple[Any, Any]:
    """The model and its tokenizer, from the Hugging Face hub or a folder."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    if (Path(name) / "adapter_config.json").is_file():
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
    trained = layers[trunk:] if settings.top_layers or (settings.lora_rank and layers) else model
    if trained is model and takes_images(model.config):  # The vision tower never trains.
        trained = torch.nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    if not settings.lora_rank:
        model.requires_grad_(False)
        trained.requires_grad_(True)
        return model, trunk

    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    inside = set(trained.modules()) - {model.get_output_embeddings()}
    targets = {
        name: m
        for name, m in model.named_modules()
        if m in inside and isinstance(m, torch.nn.Linear | Conv1D)
    }
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, config), trunk
