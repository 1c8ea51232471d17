"""The `[rollout]` table of a recipe."""

from pydantic import PositiveFloat, PositiveInt

from saltus.settings import Table


class RolloutSettings(Table):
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
