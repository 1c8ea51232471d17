"""`saltus eval`"""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Literal

from saltus.cli.options import Assignments, TrustCode
from saltus.credentials import scrub
from saltus.errors import SaltusError
from saltus.parts import parse_assignments
from saltus.records import Episode, as_text


def evaluate(
    run_or_recipe: str,
    /,
    *,
    assignments: Assignments = (),
    checkpoint: str | None = None,
    split: Literal["test", "validation", "train"] = "test",
    out: Path | None = None,
    trust_code: TrustCode = False,
) -> None:
    """Play the test tasks, and print the result as JSON.

    Given one request, as in --set document=report.pdf --set question="Who signed it?", print its answer.

    Parameters
    ----------
    run_or_recipe
        A run folder, for its trained weights, or a recipe, for its untrained model or its endpoint.
    assignments
        Change a recipe key, as in --set eval.tasks=50. May be repeated.
    checkpoint
        Use this checkpoint of the run: best, last, or the name of its folder.
    split
        Which tasks to play. Demonstrations should come from train.
    out
        Also write the episodes to this file.
    """
    import saltus.train

    overrides = parse_assignments(assignments)
    score = saltus.train.evaluate(
        run_or_recipe,
        overrides,
        checkpoint=checkpoint,
        split=split,
        out=out,
        trust_code=trust_code,
        progress=True,
    )
    if not isinstance(score, Episode):
        print(scrub(json.dumps(dataclasses.asdict(score))))
        for caveat in score.caveats:
            logging.getLogger("saltus").info("Of %d episodes: %s.", score.episodes, caveat)
    elif score.ending in ("context_length", "reply_length"):
        limit = "context_tokens" if score.ending == "context_length" else "reply_tokens"
        actions = [step.action for step in score.steps]
        raise SaltusError(f"no answer: the model ran out of room after {actions}; raise rollout.{limit}")
    else:
        print(as_text(score.final_observation or ""))
