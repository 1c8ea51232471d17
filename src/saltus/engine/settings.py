"""The `[model]` and `[engine]` tables of a recipe."""

import datetime
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from saltus.settings import Config


class ModelSettings(Config):
    """Which model, and which of its weights train."""

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    adapter: Literal["lora", "dora", "ia3", "lokr"] = "lora"
    lora_rank: NonNegativeInt = 16
    """0 trains the weights themselves."""
    lora_alpha: PositiveFloat = 32.0
    top_layers: PositiveInt | None = None
    """Train only this many layers, counted from the output."""
    quantize: bool = False
    """Keep the frozen weights in 4 bits."""
    template: str | None = None
    """A Jinja file to use in place of the model's chat template."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    image_options: dict[str, Any] = Field(default_factory=dict)
    """For a vision-language model's image processor, such as `do_image_splitting` or `max_pixels`."""
    date: datetime.date = Field(default_factory=datetime.date.today)
    """What a chat template is told that today is."""


class EngineSettings(Config):
    """How the model is computed. These change the cost, and the result only by rounding."""

    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    share_prefixes: bool = True
    """False computes row by row."""
    cache_tokens: PositiveInt | None = None
    batch_tokens: PositiveInt | None = None
    """The most tokens in one pass. `Budgets` chooses these two by default."""
    cache_bits: Literal[8] | None = None
    """Keep keys and values in 8 bits, and not at the model's precision."""
    checkpoint_activations: bool | None = None
    """By default on CUDA, for passes whose activations would not fit."""
    attention: Literal["auto", "blocks", "triton"] = "auto"
    fuse_layers: bool = True
    """False runs the model's own layers."""
    pack_weights: bool | None = None
    """On a CPU, give fused layers a second copy of the weights. By default, if memory allows."""
    cuda_graphs: bool = True

    @field_validator("attention", mode="before")
    @classmethod
    def _migrate_attention(cls, value: object) -> object:
        """A stored run may name FlexAttention, which the Triton kernels replace."""
        return "auto" if value == "flex" else value
