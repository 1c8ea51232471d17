"""LAVA: advantages from linear models of values and of actions, fitted across tasks and across updates."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from saltus.credit import steps, tree
from saltus.credit.contract import Context, Credit, Floats, Fraction, Ints, method
from saltus.credit.matching import match, states
from saltus.credit.normalisation import ROUNDING, normalise, shares, spread, tied
from saltus.methods.lava import models
from saltus.methods.lava.features import features
from saltus.records import Episode

PREDICTION_WEIGHT = 3.0
"""The weight of a predicted advantage against the sampled one, if predictions have had a slope of 1."""


@method(source="original", across_groups=True)
def lava(
    episodes: list[Episode], context: Context, gamma: Fraction = 0.95, lam: Fraction | None = None
) -> list[Credit]:
    """GAE on values that are predicted from the text, plus what such actions have earned in such states.

    A_t = Z(D_t + weight * P(s_t, a_t); the batch)
    D_t = GAE(gamma, lam; V) - its mean in the group's other episodes, at the same turn and in the same state

    V and P are ridge regressions on n-grams, and neither was fitted on the group that it scores. By default
    `lam` is 1 minus V's correlation with the returns, so plain returns take over where the features fail.
    """
    of_states, of_actions = features(episodes)
    owners = steps.episode_indices(episodes)
    weights = shares(owners, tree.copies(episodes))
    matches = match((episode.group_key, key) for episode in episodes for key in states(episode)[:-1])

    values = models.held_out_values(episodes, of_states, weights, gamma, context.state)
    lam = 1 - models.correlation(episodes, values, gamma, context.state) if lam is None else lam
    gae = models.gae(episodes, values, gamma, lam)
    baseline = _mean_in_other_episodes(gae, models.peers(episodes), owners, weights)
    baseline += _mean_in_other_episodes(gae - baseline, matches, owners, weights)
    predicted, slope = models.predicted_advantages(of_actions, gae - baseline, weights, context.state)
    mixed = gae - baseline + PREDICTION_WEIGHT * slope * predicted

    group_ids, (returns, magnitudes) = match(e.group_key for e in episodes), steps.returns(episodes, gamma)
    totals, total_magnitudes = steps.totals(episodes)
    is_uniform = _in_uniform_group(episodes, group_ids, matches, returns, magnitudes)
    counted = ~(is_uniform | _in_solved_group(episodes, totals, total_magnitudes, context.state))[owners]
    centre, deviation = (mixed[counted].mean(), mixed[counted].std()) if counted.any() else (0.0, 0.0)
    counted &= deviation > ROUNDING * magnitudes.max()
    details: dict[str, Any] = {"value": values, "gae": gae, "baseline": baseline, "predicted": predicted}
    constants = {"lambda": lam, "weight": PREDICTION_WEIGHT * slope, "mean": centre}
    details |= {name: np.full(len(owners), x) for name, x in constants.items()} | {"sd": deviation * counted}
    return steps.split(
        episodes,
        np.divide(mixed - centre, deviation, out=np.zeros_like(mixed), where=counted),
        base=normalise(totals, group_ids, total_magnitudes)[owners],
        matches=matches,
        details=details,
    )


def _mean_in_other_episodes(values: Floats, sets: Ints, owners: Ints, weights: Floats) -> Floats:
    """Average over the steps that other episodes have in each step's set, and over one more that is 0."""
    own_steps = match(zip(sets.tolist(), owners.tolist(), strict=True))

    def others(terms: Floats) -> Floats:
        return (np.bincount(sets, terms)[sets] - np.bincount(own_steps, terms)[own_steps]).astype(np.float64)

    return others(weights * values) / (others(weights) + 1)


def _in_uniform_group(
    episodes: list[Episode], group_ids: Ints, matches: Ints, returns: Floats, magnitudes: Floats
) -> NDArray[np.bool_]:
    """Say of each episode whether it has peers, and they all went through its states to the same return."""
    starts = np.flatnonzero(steps.turns(episodes) == 0)
    paths = match(path.tobytes() for path in np.split(matches, starts[1:])).astype(np.float64)
    alike = (spread(paths, group_ids) == 0) & tied(returns[starts], group_ids, magnitudes[starts])
    return alike & (np.bincount(group_ids)[group_ids] > 1)


def _in_solved_group(
    episodes: list[Episode], totals: Floats, magnitudes: Floats, state: dict[str, Any]
) -> NDArray[np.bool_]:
    """Say of each episode whether it and all its peers earned the best total reward that any episode has.

    What then tells their steps apart is the discount and V's errors, which standardising would magnify.
    """
    state["best"] = best = max(float(totals.max()), state.get("best", -np.inf))
    groups = models.peers(episodes)[steps.turns(episodes) == 0]
    return np.bincount(groups, totals < best - ROUNDING * magnitudes)[groups] == 0
