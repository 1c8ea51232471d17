"""Credit and losses on trees, worked out by hand. None of these numbers is GRPO's."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.registered import loaded
from tree_cases import grown, root, turn

from saltus import SaltusError
from saltus.credit import estimator
from saltus.objectives import Tokens

BUILT_IN = loaded("objective")


def credit(group, method, **settings):
    return estimator(method, **settings)(group).credits


def assert_advantages(group, method, expected, **settings):
    found = [own.advantages.tolist() for own in credit(group, method, **settings)]
    assert found == [pytest.approx(own, abs=1e-4) for own in expected]
    plain = [own.advantages.tolist() for own in credit(group, "grpo")]
    assert found != [pytest.approx(own, abs=1e-3) for own in plain]


def test_at2po_backs_values_up_by_the_softmax_of_surprise():
    a = root("a", [turn(0.0), turn(0.0, surprise=math.log(3))], 1)
    group = [a, grown("b", a, 1, [turn(0.0, surprise=0.0)], 0)]
    assert_advantages(group, "at2po", [[0.75 - 0.25, 1], [0.5, -1]])


def test_a_branch_that_stopped_before_a_move_of_its_own_is_a_leaf_apart():
    a = root("a", 2, 1)
    stopped = grown("b", a, 1, 1)
    assert_advantages(
        [a, replace(stopped, steps=stopped.steps[:1])], "murphy", [[0.5**0.5, 0], [-(0.5**0.5)]]
    )
    found = credit([a, replace(stopped, steps=stopped.steps[:1])], "at2po")
    assert np.concatenate([own.advantages for own in found]) == pytest.approx([1, 1, -1], abs=1e-4)


def test_murphy_credits_an_attempt_with_its_best_child():
    a = root("a", 2, 0)
    group = [a, grown("b", a, 1, 1, 1), root("c", 2, 0), root("d", 1, 1)]
    z, third = 0.5**0.5, 3**-0.5
    assert_advantages(group, "murphy", [[third, -z], [third, z], [-2 * third, 0], [third]])
    worth = np.array([0.9 * 0.5 / 2, 0, 1])
    first = (worth - worth.mean()) / worth.std(ddof=1)
    assert_advantages(
        group, "murphy", [[first[0], -z], [first[0], z], [first[1], 0], [first[2]]], backup="mean"
    )
    assert credit(group, "murphy", backup="mean", gamma=0)[0].advantages[0] == pytest.approx(-third, abs=1e-4)


def test_murphy_can_go_by_a_signal():
    group = [root(name, [turn(0.0, signals={"score": score})]) for name, score in (("a", 0.5), ("b", 0))]
    assert_advantages(group, "murphy", [[0.5**0.5], [-(0.5**0.5)]], score="score")


def test_branpo_judges_prefixes_and_suffixes_apart_and_masks_the_longer():
    a, c = root("a", 3, 1), root("c", 2, 0, metadata={"suffix_from": 1})
    group = [a, grown("b", a, 1, 1, 1), c]
    z, third = 0.5**0.5, 3**-0.5
    assert_advantages(group, "branpo", [[z, 0, 0], [z, third], [-z, -2 * third]])


def test_appo_gives_a_token_the_mean_of_the_branches_that_kept_it():
    a = root("a", [turn(0.0, 0.0, 0.0), turn(0.0, 0.0)], 1)
    group = [a, root("z", 1), grown("b", a, 0, 1, 0, token=1), grown("c", a, 1, 1, 1, token=1)]
    first, other, *branches = credit(group, "appo")
    assert np.concatenate(first.token_advantages) == pytest.approx([1, 2, 2, 2, 1], abs=1e-4)
    assert other.advantages == pytest.approx([-1], abs=1e-4) and not any(b.advantages.any() for b in branches)


def test_cbpo_shares_prefixes_and_strengthens_the_fork_that_mattered():
    a = root("a", 3, 1)
    group = [a, grown("b", a, 1, 2, 0), grown("c", a, 2, 1, 1), root("d", 1, 0)]
    z = 0.75**0.5  # The forks' deviations are 0.5 and 0, so their Z is 1 and -1, clipped to z / 2.
    expected = [[0, (1.1 * z + z) / 2, 0.9 * z], [-1.1 * z] * 3, [0.9 * z] * 3, [-z]]
    assert_advantages(group, "cbpo", expected)
    assert credit(group, "cbpo", phi=4)[1].advantages == pytest.approx([-1.05 * z] * 3, abs=1e-4)
    with pytest.raises(SaltusError, match="eta below phi"):
        estimator("cbpo", eta=2.0)


def test_retries_are_compared_within_and_across_rounds():
    again = {"metadata": {"retry": 1}}
    group = [root("a", 1), root("b", 1), root("c", 1, 1, **again), root("d", 1, 0, **again)]
    z = 0.5**0.5
    assert_advantages(group, "feedback_retry", [[-0.25], [-0.25], [z + 0.25], [0.25 - z]])
    assert_advantages(group, "feedback_retry", [[-0.5], [-0.5], [z + 0.5], [0.5 - z]], across=2)


def steps_of(*moves):
    return [turn(0.0, state=move[0], action=move[1]) for move in moves]


def test_a_copied_step_counts_once_with_the_mean_of_its_futures():
    a, other = root("a", steps_of("Sa", "Mx"), 1), root("o", steps_of("Sb"), 0.25)
    group = [a, *(grown(name, a, 1, steps_of("My"), 0) for name in "bcd"), other]
    for own in credit(group, "gigpo", gamma=1.0, divide_by_std=False):  # Both moves from S earned a quarter.
        assert own.advantages[0] == own.base[0]
    twin = root("t", steps_of("Sa", "Mx"), 1)
    [first, *_] = credit([*group[:4], twin], "salt", divide_by_std=False)
    assert first.advantages[0] == pytest.approx((0.25 + 1) / 2 - 0.4)


@pytest.mark.parametrize("method", ["salt", "gigpo", "hgpo", "graphgpo", "g2po", "gagpo", "bellman"])
@pytest.mark.parametrize("keys", [(), "tools"])
def test_every_graph_method_tells_a_copy_from_a_second_visit(method, keys):
    call = '<tool_call>{"name": "go", "arguments": {}}</tool_call>'
    path = [turn(0.0, state="T", action="hm"), turn(0.0, state="S", action=call)]

    def ending(name):
        return [turn(0.0, state="M", action=call.replace("go", name))]

    a = root("a", [*path, *ending("x")], 1)
    others = [
        root("o", [path[0], replace(path[1], action=call.replace("go", "no"))]),
        root("p", a.steps, 0.5),
    ]
    group = [a, grown("b", a, 2, ending("y"), 0), grown("c", a, 2, ending("y"), 0), *others]
    unrelated = [replace(episode, parent=None) for episode in group]
    found, naive = (
        np.concatenate([c.advantages for c in credit(g, method, keys=keys)]) for g in (group, unrelated)
    )
    assert np.abs(found - naive).max() > 0.01


def test_parents_in_a_ring_or_absent_do_not_hang():
    a = grown("a", root("b", 2), 1, 1, 1)
    assert len(credit([a, grown("b", a, 1, 1), grown("c", root("gone", 2), 1, 1)], "at2po")) == 3


def gradient(term, changes, advantages, entropies=None, episodes=None):
    logprobs = torch.tensor(changes, requires_grad=True)
    zeros, episodes = torch.zeros(len(changes)), torch.tensor(episodes or [0] * len(changes))
    entropies = torch.tensor(entropies) if entropies else zeros
    tokens = Tokens(logprobs, zeros, torch.tensor(advantages), episodes, entropies, zeros, episodes=episodes)
    BUILT_IN[term](tokens).sum().backward()
    return logprobs.grad.tolist()


def test_aepo_scales_by_entropy_and_keeps_a_gradient_past_the_clip():
    found = gradient("entropy_clipped", [0.0, math.log(2), math.log(0.5)], [1.0, 1.0, -1.0], [3.0, 1.0, 2.0])
    assert found == pytest.approx([-1.2, -0.8 * 1.2, 0])


def test_appo_scales_by_the_future_and_drops_runaway_episodes():
    changes, advantages = [0.0, 0.1, 0.0, 2.0, 2.0, 0.0], [1.0, 1.0, 1.0, -1.0, -1.0, -1.0]
    found = gradient("future_clipped", changes, advantages, episodes=[0, 0, 1, 2, 2, 2])
    first, second = 1 + math.exp(0.1 * 2 ** (-1 / 64)), (1 + math.exp(0.1)) * math.exp(0.1)
    assert found == pytest.approx([-first, -second, -2, 0, 0, 0])
