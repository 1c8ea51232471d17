import json
import math
from dataclasses import replace

import numpy as np
import pytest
from support.credit_cases import advantages, flat, walk, wander
from support.shipped import shipped

from saltus.credit import Context, estimator

PLAIN = {"gamma": 1.0, "prior": 1e-9}


def standardised(values):
    return pytest.approx(np.array(values) / math.sqrt(np.mean(np.square(values))), abs=1e-4)


def test_as_it_ships_a_good_move_is_credited_in_an_episode_that_was_lost():
    group = [walk("S a X c W", 1), walk("S a X d L", 0), walk("S b Y c L", 0), walk("S b Y d L", 0)]
    prior = 0.7 * (0.9 + 1) / 8  # 0.7 pseudo-visits at the mean return of the eight steps.
    x, y = (1 + prior) / 2.7, prior / 2.7
    s = (2 * 0.9 * x + 2 * 0.9 * y + prior) / 4.7
    to_x, to_y = 0.9 * x - s, 0.9 * y - s
    result = advantages(group, shipped("bellman").credit.estimator)
    assert flat(result) == standardised([to_x, 1 - x, to_x, -x, to_y, -y, to_y, -y]) and result[1][0] > 0


def test_a_step_is_credited_by_where_it_led_and_not_by_what_followed():
    # X is worth 1/2 and Y nothing, so S is worth 1/4. Going to X was right even for the one that then lost.
    group = [walk("S a X c W", 1), walk("S a X d L", 0), walk("S b Y c L", 0), walk("S b Y d L", 0)]
    assert flat(advantages(group, "bellman", **PLAIN)) == standardised(
        [0.25, 0.5, 0.25, -0.5, -0.25, 0, -0.25, 0]
    )


def test_luck_is_averaged_out_of_an_action():
    group = [walk("S a W", 1), walk("S a L", 0), walk("S b L", 0), walk("S b L", 0)]
    assert flat(advantages(group, "bellman", **PLAIN)) == standardised([1, 1, -1, -1])


def test_a_cycle_costs_its_discount_and_always_has_a_solution():
    # V = (1 + 1 + V / 2) / 3 = 0.8.
    group = [walk("S a W", 1), walk("S b S a W", 1)]
    assert flat(advantages(group, "bellman", **PLAIN | {"gamma": 0.5})) == standardised([0.2, -0.4, 0.2])
    endless = [walk("S a S a S", [1, 1], ending="turn_limit"), walk("S a S", 1, ending="turn_limit")]
    assert all(map(math.isfinite, flat(advantages(endless, "bellman", gamma=1.0))))


def test_a_truncated_episode_goes_on_as_others_did():
    def last(ending, place):
        group = [
            walk("S a X c W", 1),
            walk("S a X c W", 1),
            walk("S d L", 0),
            walk(f"S b {place}", 0, ending=ending),
        ]
        return advantages(group, "bellman", **PLAIN)[3][0]

    assert last("turn_limit", "X") > 0 > last("finished", "X") == pytest.approx(last("turn_limit", "Z"))


def test_a_rare_state_is_shrunk_toward_the_groups_mean():
    group = [walk("S a X c W", 1), walk("S a X c W", 1), walk("S b Y c L", 0), walk("S b Y c L", 0)]
    # With two imagined visits worth 1/2, X is worth 3/4 and Y 1/4.
    assert flat(advantages(group, "bellman", **PLAIN | {"prior": 2})) == standardised([1] * 4 + [-1] * 4)


@pytest.mark.parametrize("start", ["S", None])
def test_where_nothing_matches_it_is_grpo(start):
    batch = [
        replace(
            episode,
            steps=tuple(
                replace(step, observation=(t == 0 and start) or f"{number} {t}")
                for t, step in enumerate(episode.steps)
            ),
        )
        for number, episode in enumerate(wander(0))
    ]
    assert flat(advantages(batch, "bellman")) == pytest.approx(flat(advantages(batch, "grpo")))


def test_ties_and_lone_episodes_get_zero_and_the_scale_of_rewards_is_nothing():
    assert set(
        flat(advantages([walk("S a X b W", 10)] * 8 + [walk("S a X b S c W", 1, "lone")], "bellman"))
    ) == {0}
    scaled = [replace(e, steps=tuple(replace(s, reward=100 * s.reward) for s in e.steps)) for e in wander(1)]
    assert flat(advantages(scaled, "bellman")) == pytest.approx(
        flat(advantages(wander(1), "bellman")), abs=1e-4
    )


def test_memory_carries_a_tasks_values_to_its_next_group():
    earlier = [walk("S a X c W", 1)] * 4 + [walk("S b Y c L", 0)] * 4
    later = [walk("S a X c W", 1), walk("S a X c L", 0), walk("S b Y c W", 1), walk("S b Y c L", 0)]

    def difference(memory, task):
        estimate, context = estimator("bellman", memory=memory), Context()
        estimate([replace(episode, task_id=task) for episode in earlier], context)
        credits = estimate(later, Context(state=json.loads(json.dumps(context.state)))).credits
        return credits[0].advantages[0] - credits[2].advantages[0]

    assert difference(0.5, "t") > 1 and difference(0, "t") == pytest.approx(0) == difference(0.5, "another")
