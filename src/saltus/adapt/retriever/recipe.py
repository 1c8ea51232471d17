"""The keys of a recipe for `saltus retriever train`."""

from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.adapt.recipe import File, Fitting, OptimizerSettings, Share, check_registered
from saltus.errors import SaltusError
from saltus.retrieval.settings import Compute, Encoding
from saltus.settings import Config


class Data(Config):
    folder: File | None = None
    """A collection in BEIR's layout."""
    generated: NonNegativeInt = 0
    """Make up a collection with this many queries, in place of a folder."""
    split: str = "train"
    """The split of `qrels/` that is trained on."""
    text: File | None = None
    """Documents for adaptation, in place of the corpus."""
    negatives: File | None = None
    """A TREC run to sample hard negatives from, in place of BM25's ranking."""


class Backbone(Config):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora_rank: NonNegativeInt = 16
    lora_alpha: PositiveFloat = 32.0
    top_layers: PositiveInt | None = None


class Adaptation(OptimizerSettings):
    """The first phase: next-token prediction on unlabelled text, with an auxiliary loss."""

    updates: NonNegativeInt = 100
    rows: PositiveInt = 8
    """The batch size."""
    length: PositiveInt | None = None
    """Pack the text into rows of this many tokens. Otherwise each document is a row."""
    loss: str = "csplade"
    """The auxiliary loss: a part of the kind `adaptation`, from logits and targets to a sum over tokens."""
    weight: NonNegativeFloat = 1.0
    """The weight of the auxiliary loss."""


class Contrast(OptimizerSettings):
    """The second phase: contrastive training."""

    epochs: PositiveFloat = 1.0
    updates: NonNegativeInt | None = None
    """The number of updates, in place of `epochs`."""
    queries: PositiveInt = 8
    """The batch size."""
    negatives: NonNegativeInt = 1
    """The number of hard negatives for each query."""
    depth: PositiveInt = 30
    """Hard negatives are sampled from this many of a query's highest-ranked irrelevant documents."""
    query_flops: NonNegativeFloat = 0.003
    """The weight of the FLOPS regulariser on queries, which makes their vectors sparse."""
    document_flops: NonNegativeFloat = 0.003
    ramp: Share = 0.33
    """The fraction of the phase over which both FLOPS weights rise, quadratically."""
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

    def check(self) -> None:
        if self.data.generated and self.data.folder:
            raise SaltusError("data.generated makes up the collection; to use your own, leave it out")
        if self.adaptation.updates:
            check_registered("adaptation", self.adaptation.loss)
