"""Audits SALT against its base where their gradients can differ: full history and sampled reasoning.

    python benchmarks/salt_effect.py MODEL [--updates N] [--groups N] [--continuations N] [--json]

It first trains the model a little with GRPO. It also sweeps the history, and times matching by embeddings.
"""

import argparse
import json
import logging
import tempfile
import time

from saltus.audit.evidence import gather
from saltus.audit.measuring import measure
from saltus.credit import estimator
from saltus.engine.models.embedding import encoder
from saltus.train import train
from saltus.train.display import Display

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--updates", type=int, default=0, help="after the warm-up")
    parser.add_argument("--groups", type=int, default=48)
    parser.add_argument("--continuations", type=int, default=8)
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    estimators = {"grpo": estimator("grpo")}
    estimators |= {f"salt history={length}": estimator("salt", history=length) for length in range(1, 6)}
    estimators["salt embeddings"] = estimator("salt", similarity=0.9, encoder=ENCODER)

    changes = {"model.name": arguments.model, "credit.method": "grpo", "agent.reasoning_tokens": 4}
    changes |= {"train.updates": arguments.updates, "eval": {"every": 0, "tasks": 4}}
    if arguments.model.startswith("tiny"):
        changes["train.learning_rate"] = 2e-3
    with tempfile.TemporaryDirectory() as run, Display(False) as display:
        train("house", changes, out=run)
        evidence = gather(
            run, {}, {}, "model", 0, "sampled", 0.95, arguments.groups, arguments.continuations, display
        )
        result = measure(evidence, estimators, display)
    print(result)

    episodes, costs = [episode for group in evidence.groups for episode in group], {}
    encoder.cache_clear()  # It remembers the audit's texts, and would be timed at looking them up.
    encoder(ENCODER)
    for name in ("salt history=3", "salt embeddings"):
        start = time.process_time()
        estimators[name](episodes)
        costs[name] = 1000 * (time.process_time() - start) / result.steps
        print(f"{name}: {costs[name]:.4f} processor seconds for 1,000 steps")
    if arguments.json:
        print(
            json.dumps({"cosines": {f.method: f.gradient_cosine for f in result.findings}, "seconds": costs})
        )


if __name__ == "__main__":
    main()
