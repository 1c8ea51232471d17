"""What a recipe of `saltus unlearn` can say. docs/unlearn.md describes each key."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.adapt.recipe import File, Fitting, Steps
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.errors import SaltusError
from saltus.settings import Config


class Data(Config):
    forget: File | None = None
    keep: File | None = None
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.4
    """Of the pairs to keep. Half of those choose the strength, and half test it."""


class Loss(Config):
    """The weights of the terms. Every method is a choice of them."""

    learn: float = 0.0
    mismatched: float = 0.0
    divergence: float = 0.0
    keep: float = 0.0
    refuse: float = 0.0
    repel: float = 0.0
    mismatches: PositiveInt = 5
    beta: PositiveFloat = 0.5
    refusal: str = "I don't know."
    summed: bool = False
    """Whether an answer's cross-entropy is the sum over its tokens, and not the mean."""


class Training(Steps):
    updates: PositiveInt = 100
    batch: PositiveInt = 2
    subtract: bool = False
    """Whether what was learned is taken away from the model, and not added."""


class Choose(Config):
    limit: NonNegativeFloat = 0.1
    """The most that the loss on held-out pairs to keep may rise, in nats a token."""
    strengths: tuple[NonNegativeFloat, ...] = (0.25, 0.5, 1.0)
    doublings: NonNegativeInt = 6
    bisections: NonNegativeInt = 3


class Report(Config):
    classifier: str | None = None
    questions: NonNegativeInt = 20
    """Of each set, how many the model answers in words."""
    reply_tokens: PositiveInt = 64
    relearning_updates: NonNegativeInt = 20


class UnlearningRecipe(Fitting):
    paths: ClassVar = ("data.forget", "data.keep")
    risky: ClassVar = ("report.classifier",)

    command: Literal["unlearn"] = "unlearn"
    data: Data = Data()
    model: ModelSettings = Field(default_factory=ModelSettings)
    engine: EngineSettings = EngineSettings()
    loss: Loss = Loss()
    train: Training = Training()
    choose: Choose = Choose()
    report: Report = Report()

    def check(self) -> None:
        if self.model.quantize or (self.model.lora_rank and self.model.adapter != "lora"):
            raise SaltusError(
                "a task vector needs a plain LoRA or whole weights; leave out quantize and adapter"
            )
        loss = self.loss
        if not (loss.learn or loss.mismatched or loss.refuse or loss.repel):
            raise SaltusError("no term of [loss] reads the pairs to forget; start from a recipe such as sku")
