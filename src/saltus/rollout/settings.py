"""The `[rollout]` table of a recipe."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from saltus.settings import Config


class Role(Config):
    """Who answers the calls that an agent makes under one `role`."""

    trained: bool = True
    """Whether its tokens bear a loss."""
    warms_up: bool = False
    """Whether they do so in the warm-up even if it is not `trained`."""
    adapter: Annotated[str, Field(pattern="^[a-z][a-z0-9_]*$")] | None = None
    """The name of weights of its own, which roles may share. By default it has the policy's."""


class RolloutSettings(Config):
    """How many episodes an update plays, and the limits on each."""

    tasks: PositiveInt = 8
    group_size: PositiveInt = 8
    temperature: PositiveFloat = 1.0
    max_turns: PositiveInt = 50
    calls_per_turn: PositiveInt = 100
    """Stops an agent that keeps asking the model and never moves."""
    reply_tokens: PositiveInt = 256
    context_tokens: PositiveInt | None = None
    """By default, all that the model and the cache allow."""
    concurrency: PositiveInt = 256
    setting_up: PositiveInt | None = None
    scoring: PositiveInt | None = None
    """How many more may be in `reset`, and in `verify`. By default those count toward `concurrency`."""
    step_timeout: PositiveFloat = 60.0
    """Seconds for any one call to the environment."""
    episode_timeout: PositiveFloat | None = None
    """Seconds for a whole episode, waiting for the model included."""
    roles: dict[str, Role] = Field(default_factory=dict)
    """If there are any, all that the agent has. By default each is the policy, and trains."""
