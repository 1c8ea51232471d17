"""The keys of a recipe for `saltus unlearn`."""

from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from saltus import registry
from saltus.adapt.recipe import File, Fitting, OptimizerSettings
from saltus.declarations import declaration_of, names_in
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.errors import SaltusError, unknown
from saltus.settings import Config

FORGETTING = "forgetting"
"""What a term gives if it trains on the forget set. A recipe needs at least one such term."""


class Data(Config):
    forget: File | None = None
    """The forget set: a file of questions and answers."""
    keep: File | None = None
    """The retain set: questions and answers that the model must go on knowing."""
    generated: NonNegativeInt = 0
    """Make up this many pairs for each set in place of the files, and first fine-tune the model on them."""
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.4
    """The fraction of the retain set that is not trained on. Half chooses the strength, and half tests it."""


class Loss(Config):
    """The weight of each term, under the name by which it is registered, and the terms' settings."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)  # The terms of other packages.

    learn: float = 0.0
    mismatched: float = 0.0
    divergence: float = 0.0
    keep: float = 0.0
    refuse: float = 0.0
    repel: float = 0.0
    mismatches: PositiveInt = 5
    """How many answers the term `mismatched` samples in an update."""
    beta: PositiveFloat = 0.5
    """The inverse temperature of the term `repel`."""
    refusal: str = "I don't know."
    """The reply that the term `refuse` teaches, for a pair that has no `safe` one."""
    summed: bool = False
    """Whether an answer's cross-entropy is the sum over its tokens, and not the mean."""

    def weights(self) -> dict[str, float]:
        """The terms that are switched on."""
        settings = ("mismatches", "beta", "refusal", "summed")
        return {name: weight for name, weight in self if weight and name not in settings}


class Training(OptimizerSettings):
    updates: PositiveInt = 100
    batch: PositiveInt = 2
    subtract: bool = False
    """Whether the task vector is subtracted from the original weights, and not added."""


class Choose(Config):
    """The search for the strength: the factor by which the task vector is scaled."""

    limit: NonNegativeFloat = 0.1
    """The most that the loss on held-out pairs to keep may rise, in nats a token."""
    strengths: tuple[NonNegativeFloat, ...] = (0.25, 0.5, 1.0)
    """The strengths that are tried first."""
    doublings: NonNegativeInt = 6
    """How often the greatest strength may be doubled, for as long as it is the best."""
    bisections: NonNegativeInt = 3
    """How often the search then bisects towards the limit."""


class Report(Config):
    classifier: str | None = None
    """A function of a question and a reply, as `./file.py:name`, that says if the reply is unwanted."""
    questions: NonNegativeInt = 20
    """How many questions of each set the model generates a reply to."""
    reply_tokens: PositiveInt = 64
    relearning_updates: NonNegativeInt = 20
    """How many updates the relearning test trains for, on half of the forget set."""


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
        if self.data.generated and (self.data.forget or self.data.keep):
            raise SaltusError("data.generated makes up the pairs; to use your own files, leave it out")
        terms, weights = registry.provided("unlearn"), self.loss.weights()
        for name in {*weights, *(self.loss.model_extra or ())} - terms.keys():
            raise unknown("key", f"loss.{name}", {f"loss.{key}" for key in (*Loss.model_fields, *terms)})
        declarations = (declaration_of(registry.load("unlearn", name)) for name in weights)
        if not any(
            FORGETTING in names_in(declaration.gives, dict(self.loss)) for declaration in declarations
        ):
            raise SaltusError(
                "no term of [loss] trains on the pairs to forget; give one a weight, as loss.learn"
            )
