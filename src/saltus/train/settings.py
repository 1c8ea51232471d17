"""What a recipe can say. docs/recipes.md describes each key."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from saltus.endpoint import EndpointSettings
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.errors import SaltusError
from saltus.evolve.ledger import Budget
from saltus.evolve.writer import WriterSettings
from saltus.objectives.examples import Aggregation
from saltus.rollout import RolloutSettings
from saltus.settings import Table
from saltus.signals.judges import JudgeSettings
from saltus.train.cluster.settings import ClusterSettings

FORMAT = 1
MAIN = "train"
"""The name of the last stage, whose tables are the recipe's own."""
METHOD_TABLES = ("source", "select", "signals", "critic", "credit", "objective")
STAGE_TABLES = (*METHOD_TABLES, "rollout", "train")
Decay = Annotated[float, Field(ge=0, lt=1)]


class About(Table):
    """What `saltus methods` says of a recipe. A recipe that extends it does not inherit this."""

    summary: str | None = None
    source: Literal["vectors", "code", "paper", "description", "original"] | None = None
    reference: str | None = None
    needs: str | None = None
    """What it takes to run, besides a CPU and a plain install."""
    not_run: str | None = None
    """What has never been tried."""
    method: str | None = None
    """The recipe that its `method` named, once that has been filled in."""


class RemotePolicy(EndpointSettings):
    """With a `base_url`, `saltus eval` and `saltus evolve` have this play in the model's place."""

    model: str = ""

    def check(self, table: str) -> None:
        super().check(table)
        if bool(self.base_url) != bool(self.model):
            raise SaltusError(f"{table}.base_url and {table}.model go together; give both or neither")


class ObjectiveSettings(Table):
    """Its other keys are tables, one for each term."""

    model_config = ConfigDict(extra="allow")

    aggregation: Aggregation = "token_mean"
    invalid_penalty: NonNegativeFloat = 0.1
    length: PositiveInt = 256


class TrainSettings(Table):
    updates: NonNegativeInt = 50
    learning_rate: PositiveFloat = 2e-4
    schedule: Literal["constant", "linear"] = "constant"
    epochs: PositiveInt = 1
    minibatches: PositiveInt = 1
    max_grad_norm: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    betas: tuple[Decay, Decay] = (0.9, 0.99)


class WarmupSettings(Table):
    updates: NonNegativeInt = 0
    teacher: str = "random"
    """`random`, `expert`, or a file of episodes."""
    failures: bool = False
    """Whether to imitate a file's failed episodes and invalid steps too."""
    episodes: PositiveInt = 32
    learning_rate: PositiveFloat | None = None
    """By default, that of `[train]`."""


class EvalSettings(Table):
    tasks: PositiveInt = 100
    attempts: PositiveInt = 1
    """Episodes for each test task. With more than one, pass^k is reported."""
    by: tuple[str, ...] = ()
    """Keys of the environment's `details`, by which success is broken down."""
    temperature: NonNegativeFloat = 0.0
    every: NonNegativeInt = 10
    """Updates between validations; 0 for none."""
    validation_tasks: PositiveInt = 50


class OutputSettings(Table):
    checkpoint_every: PositiveInt = 10
    keep_checkpoints: PositiveInt = 2
    max_episodes: NonNegativeInt = 5000
    tensorboard: bool = False
    wandb: str | None = None
    """The name of a Weights & Biases project."""


class Recipe(Table):
    """A whole run. The plain tables name a part, and their other keys are its settings."""

    format: int = FORMAT
    about: About = About()
    seed: int = 0
    deterministic: bool = False
    model: ModelSettings = Field(default_factory=ModelSettings)
    engine: EngineSettings = EngineSettings()
    cluster: ClusterSettings = ClusterSettings()
    env: dict[str, Any] = Field(default_factory=dict)
    agent: dict[str, Any] = Field(default_factory=dict)
    source: dict[str, Any] = Field(default_factory=dict)
    select: dict[str, Any] = Field(default_factory=dict)
    critic: dict[str, Any] = Field(default_factory=dict)
    stages: dict[str, dict[str, Any]] = Field(default_factory=dict)
    evolve: dict[str, Any] = Field(default_factory=dict)
    writer: WriterSettings = WriterSettings()
    budget: Budget = Budget()
    rollout: RolloutSettings = RolloutSettings()
    signals: dict[str, Any] = Field(default_factory=dict)
    judge: JudgeSettings = JudgeSettings()
    endpoint: RemotePolicy = RemotePolicy()
    credit: dict[str, Any] = Field(default_factory=dict)
    objective: ObjectiveSettings = ObjectiveSettings()
    train: TrainSettings = TrainSettings()
    warmup: WarmupSettings = WarmupSettings()
    eval: EvalSettings = EvalSettings()
    output: OutputSettings = OutputSettings()

    @property
    def critic_guides(self) -> bool:
        """Whether only the critic trains, to steer sampling. It is then part of what the run leaves."""
        return bool(self.critic) and not any(t["weight"] for t in (self.objective.model_extra or {}).values())

    def staged(self) -> dict[str, "Recipe"]:
        """For each stage after the warm-up, the recipe with that stage's tables."""
        shared = self.model_dump(exclude={"stages", *METHOD_TABLES})
        return {name: Recipe.model_validate(shared | own) for name, own in self.stages.items()} | {MAIN: self}

    @property
    def updates(self) -> int:
        return self.warmup.updates + sum(own.train.updates for own in self.staged().values())
