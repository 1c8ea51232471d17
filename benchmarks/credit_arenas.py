"""The four environments on which methods of credit are compared: a bundled recipe, and changes to it."""

import argparse

ARENAS = {
    "lake": ("lake", {}),
    "slippery": ("lake", {"env.slippery": True, "env.size": 3, "env.max_steps": 16}),
    "house": ("house", {}),
    # Many squares of a large, open lake look alike, and only their look is matched.
    "aliased": ("lake", {"env.size": 5, "env.p": 0.85, "env.max_steps": 16, "credit.keys": "observation"}),
}
TUNING_SEED = 100
"""Reported results use the seeds from 0."""


def parser(description: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument("--only", nargs="+", choices=ARENAS, default=list(ARENAS))
    options.add_argument("--json", action="store_true", help="end with one line of JSON")
    return options
