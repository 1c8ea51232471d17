"""The tables and plots of credit_learning.py, from its finished runs."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from credit_rows import BASELINE, OURS
from intervals import difference, points

from saltus import files
from saltus.audit import statistics
from saltus.credit.contract import Floats
from saltus.report.plot import Curve, plot

SHARE_OF_GAIN = 0.9


class Record(NamedTuple):
    episodes: list[int]
    """The episodes of each update after the warm-up."""
    success: list[float]
    """Their success."""
    wins: list[float]
    """The success of the last weights on each test task. Tuning runs have none."""


def smoothed(values: Floats) -> Floats:
    """Average over an eighth of the updates, along the last axis."""
    window = max(values.shape[-1] // 8, 1)
    return np.lib.stride_tricks.sliding_window_view(values, window, axis=-1).mean(-1)


def targets(baseline: Floats) -> Floats:
    """Find where the baseline has made 90% of its gain, from its first update to the end of its curve."""
    return baseline[..., 0] + SHARE_OF_GAIN * (smoothed(baseline)[..., -1] - baseline[..., 0])


def episodes_to_target(episodes: Floats, curves: Floats, baseline: Floats) -> Floats:
    """Find the middle of the first window that reaches the target, or infinity."""
    reached = smoothed(curves) >= targets(baseline)[..., None]
    return np.where(reached.any(-1), smoothed(episodes)[reached.argmax(-1)], math.inf)


def measure(runs: Mapping[str, Sequence[Record]]) -> dict[str, dict[str, Any]]:
    episodes = np.cumsum(runs[BASELINE][0].episodes, dtype=float)
    curves = {method: np.array([run.success for run in runs[method]]) for method in runs}
    tests = {method: np.array([run.wins for run in runs[method]]) for method in runs}
    seeds = len(runs[BASELINE])
    resampled = statistics.resamples(seeds, np.random.default_rng(0)) / seeds
    results = {}
    for method, curve in curves.items():
        needed = episodes_to_target(episodes, resampled @ curve, resampled @ curves[BASELINE])
        smooth = smoothed(curve)
        results[method] = {
            "episodes": [
                float(episodes_to_target(episodes, curve.mean(0), curves[BASELINE].mean(0))),
                *np.quantile(needed, [0.025, 0.975], method="nearest").tolist(),
            ],
            "training": float(curve.mean()),
            "training_over_baseline": difference(curve, curves[BASELINE]),
            "training_over_ours": difference(curve, curves[OURS]),
            "test": [float(tests[method].mean()), *statistics.interval(tests[method])],
            "test_by_seed": tests[method].mean(1).tolist(),
            "test_over_baseline": difference(tests[method], tests[BASELINE]),
            "test_over_ours": difference(tests[method], tests[OURS]),
            "curve": np.round([smoothed(episodes), smooth.mean(0), smooth.min(0), smooth.max(0)], 4).tolist(),
        }
    return results


def table(results: Mapping[str, Mapping[str, Any]], tuned: Mapping[str, Mapping[str, float]]) -> str:
    def counts(values: Sequence[float]) -> str:
        return "{} ({} to {})".format(*(f"{x:,.0f}" if math.isfinite(x) else "never" for x in values))

    lines = [
        "| Method | Episodes to the target | Mean in training, % | Test, % | Over GRPO | Over LAVA | Tuned |",
        "|---|---|---|---|---|---|---|",
    ]
    for method, result in results.items():
        cells = [f"`{method}`", counts(result["episodes"]), f"{100 * result['training']:.1f}"]
        cells.append(points(result["test"]))
        for key, other in (("test_over_baseline", BASELINE), ("test_over_ours", OURS)):
            cells.append("" if method == other else points(result[key], "+"))
        cells.append(", ".join(map(str, tuned.get(method, {}).values())))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def report(
    name: str,
    starts: Sequence[Record],
    runs: Mapping[str, Sequence[Record]],
    tuned: Mapping[str, Mapping[str, float]],
    out: Path,
) -> dict[str, Any]:
    """Print a row's table, and write it to `out` with its figures and its plot."""
    results, start = measure(runs), float(np.mean([run.wins for run in starts]))
    target = float(targets(np.mean([run.success for run in runs[BASELINE]], axis=0)))
    text = f"{name}: {start:.1%} on the test at the start. The target is {target:.1%} in training.\n\n"
    print(text := text + table(results, tuned) + "\n", flush=True)
    figures = {"start": start, "target": target, "methods": results, "tuned": tuned}
    curves = {method: Curve(*result["curve"]) for method, result in results.items()}
    title = f"{name}: success in training, with the range over seeds"
    files.write_text(out / "table.md", text)
    files.write_text(out / "results.json", json.dumps(figures))
    files.write_text(out / "curves.svg", plot(curves, title, "episodes", (",.0f", ".0%")))
    return figures
