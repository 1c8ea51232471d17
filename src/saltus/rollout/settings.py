"""The `[rollout]` table of a recipe."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from saltus.settings import Config


class Role(Config):
    """Which weights answer the calls that an agent makes under one `role`, and whether they train."""

    trained: bool = True
    """Whether the role's tokens have a loss. Without an `adapter`, it still changes as the policy does."""
    warms_up: bool = False
    """Whether the role imitates the teacher in the warm-up, even if it is not `trained`."""
    adapter: Annotated[str, Field(pattern="^[a-z][a-z0-9_]*$")] | None = None
    """The name of separate weights, which start untrained and which roles may share."""


class RolloutSettings(Config):
    """How many episodes an update plays, and the limits on each."""

    tasks: PositiveInt = 8
    """The number of groups in an update."""
    group_size: PositiveInt = 8
    """The number of episodes in a group."""
    temperature: PositiveFloat = 1.0
    """The temperature for sampling, and for scoring what was sampled."""
    max_turns: PositiveInt = 50
    calls_per_turn: PositiveInt = 100
    """This limit stops an agent that keeps calling the model and never acts."""
    reply_tokens: PositiveInt = 256
    """The most tokens in each free-text reply."""
    context_tokens: PositiveInt | None = None
    """The limit on a prompt and its reply; by default, all that the model and the KV cache allow."""
    concurrency: PositiveInt = 256
    """The most episodes in play at once. An environment may have a lower default."""
    setting_up: PositiveInt | None = None
    """How many more episodes may be in `reset`. By default they count toward `concurrency`."""
    scoring: PositiveInt | None = None
    """How many more episodes may be in `verify`. By default they count toward `concurrency`."""
    step_timeout: PositiveFloat = 60.0
    """The seconds allowed for one call to the environment."""
    episode_timeout: PositiveFloat | None = None
    """The seconds allowed for a whole episode, waiting for the model included."""
    roles: dict[str, Role] = Field(default_factory=dict)
    """Every role that the agent calls. With no table, each role uses the policy's weights, and trains."""
