"""What a recipe of `saltus personalize` can say. docs/personalize.md describes each key."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from saltus.adapt.pairs import Epochs
from saltus.adapt.recipe import File, Fitting
from saltus.adapt.users.tasks import TASKS
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.errors import SaltusError, unknown
from saltus.settings import Config
from saltus.signals.judges import JudgeSettings

READING = ("data.day_first", "data.case_sensitive", "data.ignore_columns")
"""The keys that say how one file is read, which `add` and `eval` may set anew."""


class Data(Config):
    users: File | None = None
    others: File | None = None
    """Other people, on whom the shared adapter is trained."""
    generated: NonNegativeInt = 0
    """Make up this many users, in place of the two files."""
    task: str | None = None
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The newest share of a history that becomes its queries, if the file gives none."""
    day_first: bool | None = None
    case_sensitive: bool = False
    """Whether ids that differ only in case are two people. Otherwise they are refused."""
    ignore_columns: tuple[str, ...] = ()
    """Columns of a table to leave out. Any other that is not understood is refused."""


class Prompt(Config):
    instruction: str | None = None
    retrieved: NonNegativeInt = 1
    field_tokens: PositiveInt = 512
    """How much of a retrieved item's input, and of its output, is shown."""
    mixed: bool = True
    """In training, show each example's profile and retrieved items only half of the time."""


class Profile(JudgeSettings):
    """Its model `policy` is `model.name`, without any adapter."""

    items: NonNegativeInt = 10
    reply_tokens: PositiveInt = 96
    temperature: NonNegativeFloat = 0.6


class Eval(Config):
    reply_tokens: PositiveInt = 64


class Serve(Config):
    loaded: PositiveInt = 32
    """The most users whose adapter and history are in memory."""


class UsersRecipe(Fitting):
    paths: ClassVar = ("data.users", "data.others")
    risky: ClassVar = ("profile.key_variable", "profile.base_url")

    command: Literal["personalize train"] = "personalize train"
    data: Data = Data()
    model: ModelSettings = Field(default_factory=ModelSettings)
    engine: EngineSettings = EngineSettings()
    prompt: Prompt = Prompt()
    profile: Profile = Profile()
    shared: Epochs = Epochs()
    user: Epochs = Epochs()
    eval: Eval = Eval()
    serve: Serve = Serve()

    def check(self) -> None:
        self.profile.check("profile")
        if self.data.task not in (None, *TASKS):
            raise unknown("data.task", str(self.data.task), TASKS)
        if not self.model.lora_rank:
            raise SaltusError("each user gets an adapter, so model.lora_rank cannot be 0")
        if self.model.quantize and (self.data.others or self.data.generated):
            raise SaltusError(
                "the shared adapter cannot be merged into 4-bit weights; set model.quantize=false"
            )
