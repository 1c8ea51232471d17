"""`saltus audit`"""

import dataclasses
import json
import logging
from typing import Literal

from saltus.cli.options import AsJson, Assignments, Repeated, TrustCode, names, variations
from saltus.credentials import scrub
from saltus.parts import parse_assignments


def audit(
    run_or_recipe: str,
    /,
    *,
    methods: str = "",
    vary: Repeated = (),
    assignments: Assignments = (),
    policy: Literal["auto", "reference", "model"] = "auto",
    skill: float = 0.5,
    truth: Literal["auto", "exact", "sampled"] = "auto",
    discount: float = 0.95,
    groups: int | None = None,
    continuations: int = 16,
    trust_code: TrustCode = False,
    as_json: AsJson = False,
) -> None:
    """Measure advantage estimators against the true advantage, and recommend one.

    Parameters
    ----------
    run_or_recipe
        A recipe, or a run folder for its trained weights.
    methods
        Estimators, as in --methods grpo,rloo,./mine.py:late. By default, the recipe's and all that need no
        signal, branch or role.
    vary
        A setting of the estimators and its values, as in --vary credit.gamma=0.9,1. May be repeated.
    assignments
        Change a recipe key. May be repeated.
    policy
        `auto` takes the model for a run or for free text, and else a reference policy that needs no model.
    skill
        How often the reference policy follows the environment's expert. Otherwise it plays at random.
    truth
        How the true advantage is found. `auto` is exact where it can be, and else a Monte Carlo estimate.
    discount
        The discount factor of the true advantage.
    groups
        How many groups to play. By default from 8, for a model with a sampled truth, to 400.
    continuations
        How many rollouts from each step give a sampled truth.
    as_json
        Print a JSON list, and not a table.
    """
    import saltus.audit

    result = saltus.audit.audit(
        run_or_recipe,
        names(methods),
        vary=variations(vary),
        changes=parse_assignments(assignments),
        policy=policy,
        skill=skill,
        truth=truth,
        discount=discount,
        groups=groups,
        continuations=continuations,
        trust_code=trust_code,
        progress=True,
    )
    if not as_json:
        print(scrub(str(result)))
        return
    fields = dataclasses.asdict(result)
    shared = {key: fields[key] for key in ("truth", "discount", "truth_error")}
    print(json.dumps([finding | shared for finding in fields["findings"]], indent=2))
    logging.getLogger("saltus").info("%s\n%s", result.conditions, result.recommendation)
