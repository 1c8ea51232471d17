"""Times a whole update of Saltus and of TRL's GRPOTrainer, in turn, on the same episodes.

    python benchmarks/against_trl.py [--json] [--scale N] [--micro-batch N] [WORKLOAD...]

Both must reach the same gradient. It needs the `dev` extra, and a quiet machine.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, in_child

HERE = Path(__file__).parent
GRADIENT_TOLERANCE = 1e-3


def measure(name: str, scale: int, micro_batch: int | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        print(f"{name}: Saltus", file=sys.stderr)
        plain = in_child(HERE / "saltus_side.py", name, folder, scale, "without-onednn")
        ours = in_child(HERE / "saltus_side.py", name, folder, scale)
        if not micro_batch:
            print(f"{name}: finding TRL's best micro-batch size", file=sys.stderr)
            micro_batch = in_child(HERE / "trl_side.py", folder)
        print(f"{name}: TRL, with micro-batches of {micro_batch}", file=sys.stderr)
        theirs = in_child(HERE / "trl_side.py", folder, micro_batch)
    if not theirs["gradient_error"] < GRADIENT_TOLERANCE:
        sys.exit(
            f"{name}: the gradients differ by {theirs['gradient_error']:.1e}, so the work was not the same"
        )
    seconds = [side["sampling"] + side["training"] for side in (theirs, ours, plain)]
    return {
        "speedup": seconds[0] / seconds[1],
        "speedup_without_onednn": seconds[0] / seconds[2],
        "memory_ratio": ours["megabytes"] / theirs["megabytes"],
        "saltus": ours,
        "trl": theirs,
    }


def report(name: str, result: dict[str, Any]) -> None:
    ours, theirs = result["saltus"], result["trl"]
    print(f"\n{name}: {result['speedup']:.1f}x as fast, in {result['memory_ratio']:.2f} of the memory")
    print("  {episodes} episodes, {logical_tokens} logical tokens, {reply_tokens:.0f} a reply".format(**ours))
    print(f"  {'':8}{'sampling':>22}{'training':>22}{'peak memory':>14}")
    for label, side in (("Saltus", ours), ("TRL", theirs)):
        parts = [f"{side[part]:.1f} s, {side[part + '_tokens']} tokens" for part in ("sampling", "training")]
        print(f"  {label:8}{parts[0]:>22}{parts[1]:>22}{side['megabytes']:>11.0f} MB")
    print(f"  with TRL's library for products in place of oneDNN: {result['speedup_without_onednn']:.1f}x")
    rate = ours["flops"] / ours["training"]
    shares = ", ".join(
        f"{rate / best:.0%} of {way} ({best / 1e9:.0f})" for way, best in ours["rates"].items()
    )
    print(f"  necessary training work at {rate / 1e9:.0f} GFLOP/s on {ours['threads']} threads: {shares}")
    print(
        f"  TRL's micro-batch: {theirs['micro_batch']}; gradients differ by {theirs['gradient_error']:.1e}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of tasks")
    parser.add_argument("--micro-batch", type=int, help="TRL's; by default its fastest is searched for")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}")
    results = {}
    for name in arguments.workloads or WORKLOADS:
        results[name] = measure(name, arguments.scale, arguments.micro_batch)
        report(name, results[name])
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
