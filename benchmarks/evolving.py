"""POLCA and ANN with a real model, beside one agent and the fixed team with at least as many calls."""

import argparse
import math
from pathlib import Path

from saltus.methods.ann.network import Layer, Network, Node, Team, as_toml, read_network
from saltus.recipe.load import load_recipe
from saltus.rollout import Tally
from saltus.train import evaluate, evolve

VOTING_TEMPERATURE = 0.5


def jury(node: Node, size: int) -> Team:
    nodes = tuple(node.model_copy(update={"id": f"voter{number}"}) for number in range(size))
    return Team(name="jury", output=tuple(voter.id for voter in nodes), nodes=nodes)


def main(arguments: list[str] | None = None) -> dict[str, Tally]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/evolving"), help="runs found there are resumed"
    )
    out = parser.parse_args(arguments).out
    polca, ann = (evolve(name, out=out / name, resume=True, progress=True) for name in ("polca", "ann"))
    print(polca, ann, sep="\n")
    fixed = read_network(Path(load_recipe("ann").agent["file"]))
    alone = Node(id="alone", role=load_recipe("polca").agent["instruction"])
    calls = math.ceil(ann.after.calls)
    voters = jury(alone, max(3, calls))  # Two make no majority.
    voting = Layer(name="answer", goal="Answer.", teams=(voters,))
    baselines = {"One agent, voting": Network(vote_on=fixed.vote_on, layers=(voting,))}
    if calls > ann.before.calls:
        checkers = jury(fixed.layers[1].best.nodes[0], max(3, calls - 1))
        baselines["The fixed team, voting"] = fixed.with_teams(1, [checkers])
    results = {
        "One agent": polca.before,
        "POLCA": polca.after,
        "The fixed team": ann.before,
        "ANN": ann.after,
    }
    for name, network in baselines.items():
        file = out / "baseline.toml"
        file.write_text(as_toml(network))
        results[name] = evaluate("ann", {"agent.file": file, "eval.temperature": VOTING_TEMPERATURE})
    for name, tally in results.items():
        print(f"{name}: {tally}; {tally.calls:.1f} calls and {tally.tokens:.0f} tokens a task")
    return results


if __name__ == "__main__":
    main()
