"""What the hooks that read the sampler's uncertainty share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from saltus.engine.uncertainty import MEASURES, TOP_SURPRISE
from saltus.errors import SaltusError
from saltus.records import Call

if TYPE_CHECKING:
    from saltus.train.settings import Recipe


def measured(calls: Sequence[Call]) -> dict[str, list[float]]:
    """Each measure, for the tokens at which the model had a choice. A teacher's reply has none."""
    # Not by origin, which a fork changes: it must come to its parent's decisions.
    open_tokens = [
        (c, at) for c in calls for at, value in enumerate(c.signals.get(TOP_SURPRISE, ())) if value
    ]
    return {name: [call.signals[name][at] for call, at in open_tokens] for name in MEASURES}


def refuse_unmeasured(recipe: "Recipe", held_out_too: bool = False) -> None:
    others = {
        "cluster.server": recipe.cluster.server,
        "evolve.method": recipe.evolve,
        "endpoint.base_url": held_out_too and recipe.endpoint.base_url,
    }
    for key in (key for key, given in others.items() if given):
        raise SaltusError(
            f"the agent {recipe.agent['name']} reads each token's uncertainty, which {key} rules out; "
            'leave that out, or set agent.name = "chat"'
        )
