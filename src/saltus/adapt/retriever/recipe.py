"""What a retriever's recipe can say. docs/retriever.md describes each key."""

from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.adapt.recipe import File, Fitting, Share, Steps
from saltus.retrieval.settings import Compute, Encoding
from saltus.settings import Config


class Data(Config):
    folder: File | None = None
    split: str = "train"
    text: File | None = None
    """Documents for adaptation, in place of the corpus."""
    negatives: File | None = None
    """A TREC run to draw hard negatives from, in place of BM25's."""


class Backbone(Config):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora_rank: NonNegativeInt = 16
    lora_alpha: PositiveFloat = 32.0
    top_layers: PositiveInt | None = None


class Adaptation(Steps):
    updates: NonNegativeInt = 100
    rows: PositiveInt = 8
    length: PositiveInt | None = None
    """Pack the text into rows of this many tokens. Otherwise each document is a row."""
    weight: NonNegativeFloat = 1.0
    """Of the loss on the transformed logits."""


class Contrast(Steps):
    epochs: PositiveFloat = 1.0
    updates: NonNegativeInt | None = None
    """In place of `epochs`."""
    queries: PositiveInt = 8
    negatives: NonNegativeInt = 1
    depth: PositiveInt = 30
    """Hard negatives are drawn from this many of a query's best wrong documents."""
    query_flops: NonNegativeFloat = 0.003
    document_flops: NonNegativeFloat = 0.003
    ramp: Share = 0.33
    """The share of the phase over which those two rise, quadratically."""
    temperature: PositiveFloat = 1.0


class Use(Config):
    """What `--set` can change when a trained retriever is used."""

    encoder: Encoding = Encoding()
    engine: Compute = Compute()


class RetrieverRecipe(Fitting, Use):
    paths: ClassVar = ("start", "data.folder", "data.text", "data.negatives")

    command: Literal["retriever train"] = "retriever train"
    start: File | None = None
    """An earlier run of the same `[model]`, whose weights this one begins with."""
    data: Data = Data()
    model: Backbone = Backbone()
    adaptation: Adaptation = Adaptation()
    train: Contrast = Contrast()
