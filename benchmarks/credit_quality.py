"""Audits `bellman` against the published methods, both at their defaults and with their settings tuned.

    python benchmarks/credit_quality.py [--only ENV...] [--discount G] [--groups N] [--json]

Each published method gets its best settings for each environment and each measure, on another seed.
`bellman` keeps its defaults.
"""

import json
from typing import Any

from credit_arenas import ARENAS, TUNING_SEED, parser

from saltus.audit import audit

GRID = {
    "credit.gamma": [0.1, 0.5, 0.7, 0.8, 0.9, 0.95, 1.0],
    "credit.lam": [0.0, 0.5, 0.8],
    "credit.divide_by_std": [True, False],
}
TUNED = ["grpo", "salt", "gigpo", "hgpo", "graphgpo", "g2po", "gagpo", "kevin", "mapo"]
MEASURES = ("gradient_cosine", "correlation")


def measure(name: str, discount: float, groups: int) -> dict[str, Any]:
    recipe, changes = ARENAS[name]
    options = {"discount": discount, "continuations": 32}

    def findings(seed: int, count: int, *methods: str, **more: Any) -> dict[str, Any]:
        report = audit(recipe, methods, changes=changes | {"seed": seed}, groups=count, **options, **more)
        return {finding.method: finding for finding in report.findings}

    defaults = findings(0, groups)
    ours = defaults.pop("bellman")
    tuning, tuned = (
        findings(seed, count, *TUNED, vary=GRID) for seed, count in [(TUNING_SEED, groups // 2), (0, groups)]
    )
    print(f"\n{name}")
    results = {}
    for key in MEASURES:
        by_default, by_tuning = (
            max(among, key=lambda m: getattr(among[m], key)) for among in (defaults, tuning)
        )
        rows = {
            "bellman": ours,
            "default": defaults[by_default],
            "tuned": tuned[by_tuning],
            "grpo": defaults["grpo"],
        }
        results[key] = {
            label: {"method": row.method, "value": getattr(row, key)} for label, row in rows.items()
        }
        for label, row in rows.items():
            low, high = row.intervals[key]
            print(
                f"  {key:16} {label:8} {getattr(row, key):.3f} ({low:.3f}, {high:.3f})  {row.method}",
                flush=True,
            )
    return results


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--discount", type=float, default=0.95)
    options.add_argument("--groups", type=int, default=400)
    arguments = options.parse_args()
    results = {name: measure(name, arguments.discount, arguments.groups) for name in arguments.only}
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
