"""The environment contract, and the built-in environments."""

from saltus.envs.contract import (
    Environment,
    Observation,
    Outcome,
    Situation,
    Split,
    Transition,
    Transitions,
    split_of,
)

__all__ = [
    "Environment",
    "Observation",
    "Outcome",
    "Situation",
    "Split",
    "Transition",
    "Transitions",
    "split_of",
]

BUILT_IN = {
    **{
        name: f"saltus.envs.{name}:{name.title()}"
        for name in (
            *("apps", "code", "house", "lake", "math", "quiz"),
            *("repair", "search", "shop", "sokoban", "sums", "support"),
        )
    },
    **{
        name.lower(): f"saltus.envs.adapters.{name.lower()}:{name}"
        for name in (
            *("ALFWorld", "AppWorld", "BFCL", "GEM", "Gymnasium", "OpenEnv", "ScienceWorld"),
            *("TextArena", "TextWorld", "WebShop"),
        )
    },
    "textworld_express": "saltus.envs.adapters.textworld_express:TextWorldExpress",
    "tau_bench": "saltus.envs.adapters.tau_bench:TauBench",
}
