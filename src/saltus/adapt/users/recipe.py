"""The keys of a recipe for `saltus personalize`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from saltus.adapt.pairs import FineTuningSettings
from saltus.adapt.recipe import File, Fitting, check_registered
from saltus.adapt.users.tasks import TASKS
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.errors import SaltusError, unknown
from saltus.settings import Config
from saltus.signals.judges import JudgeSettings

FILE_KEYS = ("data.day_first", "data.case_sensitive", "data.ignore_columns")
"""The keys that say how a file is read, which `add` and `eval` may override."""


class Data(Config):
    users: File | None = None
    """A table of the users' histories, or LaMP's files."""
    others: File | None = None
    """A file of other people, on whom the shared adapter is trained."""
    generated: NonNegativeInt = 0
    """Make up this many users, in place of the two files."""
    task: str | None = None
    """One of LaMP's tasks, or `labels`, `rating` or `text`. By default it is inferred from the file."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The newest fraction of a history that becomes its test queries, if the file marks none."""
    day_first: bool | None = None
    """Whether 03/04/2024 is in April. By default it is inferred from the file's other dates."""
    case_sensitive: bool = False
    """Whether ids that differ only in case are two people. Otherwise they are refused."""
    ignore_columns: tuple[str, ...] = ()
    """Columns of a table to leave out. Any other that is not understood is refused."""


class Prompt(Config):
    format: str = "oppu"
    """The part of the kind `prompt` that builds prompts and training examples."""
    instruction: str | None = None
    """The instruction of every prompt. By default it is the task's; a table has none."""
    retrieved: NonNegativeInt = 1
    """How many items of the user's history a prompt shows."""
    field_tokens: PositiveInt = 512
    """How many tokens of a retrieved item's input, and of its output, are shown."""
    mixed: bool = True
    """In training, show each example's profile and retrieved items only half of the time."""


class Profile(JudgeSettings):
    """The model that writes each user's profile. Its default, `policy`, is `model.name` with no adapter."""

    items: NonNegativeInt = 10
    """How many items of the history it reads. With 0 there are no profiles."""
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
    shared: FineTuningSettings = FineTuningSettings()
    user: FineTuningSettings = FineTuningSettings()
    eval: Eval = Eval()
    serve: Serve = Serve()

    def check(self) -> None:
        self.profile.check("profile")
        check_registered("prompt", self.prompt.format)
        if self.data.task not in (None, *TASKS):
            raise unknown("data.task", str(self.data.task), TASKS)
        if not self.model.lora_rank:
            raise SaltusError("each user gets an adapter, so model.lora_rank cannot be 0")
        if self.model.quantize and (self.data.others or self.data.generated):
            raise SaltusError(
                "the shared adapter cannot be merged into 4-bit weights; set model.quantize=false"
            )
