"""The methods that read signals or code, on cases worked out by hand."""

import math
from dataclasses import replace
from statistics import mean, stdev

import pytest
from credit_cases import advantages, flat, scored

from saltus import Call, Episode, SaltusError, Step
from saltus.credit import estimator, methods


def near(values):
    return pytest.approx(values, abs=1e-4)


def z(values):
    return [(value - mean(values)) / stdev(values) for value in values]


def test_igpo_normalises_and_then_accumulates():
    group = [scored([0, 1], gain=[0.5, 0]), scored([0, 0], gain=[-0.5, 0])]
    # Together, 0.5, 1, -0.5 and 0 have mean 0.25 and variance 5/16.
    unit = 1 / math.sqrt(5)
    assert flat(advantages(group, "igpo")) == near([4 * unit, 3 * unit, -4 * unit, -unit])
    assert flat(advantages(group, "igpo", together=False, gamma=0.5)) == near([1.5, 1, -1.5, -1])


def test_a_gain_of_zero_is_still_a_turn():
    group = [scored([0, 0, 0], gain=[0, 0.25, 0]), scored([0, 0, 0], gain=[0.5, 0.25, 0])]
    assert flat(advantages(group, "a2tgpo", alpha=1)) == near([-(0.5**0.5), 0, 0, 0.5**0.5, 0, 0])


def test_a2tgpo_widens_the_clip_of_an_informative_turn():
    credits = estimator("a2tgpo")([scored([0, 1], gain=[0.5, 0]), scored([0, 0], gain=[0.1, 0])]).credits
    change = 0.3 * (2 / (1 + math.exp(-1)) - 1)
    assert flat(credit.clip_scales for credit in credits) == near([1 + change, 1, 1 - change, 1])


def test_a2tgpo_discounts_later_gains_and_can_leave_the_clip_alone():
    group = [scored([0, 0, 0], gain=[0, gain, 0]) for gain in (1, -1)]
    first, _ = estimator("a2tgpo", alpha=1, gamma=0.5, clip_range=0)(group).credits
    assert first.advantages == near([0.5 / 2**0.5, 1, 0]) and first.clip_scales == near([1, 1, 1])


def test_infopo_teaches_a_tied_group_and_is_gated_in_another():
    def group(reward):
        return [
            scored([0, reward], tokens=[2, 1], feedback=[4, 0]),
            scored([0, 0], tokens=[1, 1], feedback=[-1, 0]),
        ]

    high, _, low = z([2, 2, -1])  # A token of the first step holds 4 / 2.
    assert flat(advantages(group(0), "infopo")) == near([0.05 * high, 0, 0.05 * low, 0])
    gate, base = 1 / (1 + math.exp(0.5**0.5)), 0.5**0.5
    expected = [base + gate * high, base, -base + gate * low, -base]
    assert flat(advantages(group(1), "infopo", beta=1, temperature=1)) == near(expected)


def test_iapo_routes_credit_and_keeps_its_total():
    def labelled(reward, informed, error):
        labels = {"informed": informed, "misled": [0, 0], "sources": [0, 0], "error": error}
        return scored([0, reward], tokens=[3, 1], **{f"influence__{name}": labels[name] for name in labels})

    won, lost = advantages([labelled(1, [1, 0], [0, 0]), labelled(0, [1, 0], [0, 1])], "iapo")
    # Both scores are beyond the clip, so the weights stand as exp(0.25) to exp(-0.25).
    assert (won[0] / won[1], lost[1] / lost[0]) == near((math.exp(0.5), math.exp(0.5)))
    assert (3 * won[0] + won[1], 3 * lost[0] + lost[1]) == near((4 * 0.5**0.5, -4 * 0.5**0.5))
    won, _ = advantages([labelled(1, [1, 0], [0, 0]), labelled(0, [1, 0], [0, 1])], "iapo", clip=0.1)
    assert won[0] / won[1] == near(math.exp(0.2))
    wrong = advantages([labelled(1, [0, 0], [1, 0]), labelled(0, [0, 0], [0, 0])], "iapo", beta=1)
    assert wrong[0][0] / wrong[0][1] == near(0.5) and wrong[1] == near([-(0.5**0.5)] * 2)


def test_cpo_goes_by_the_verdict_and_leaves_an_unreadable_one_out():
    group = [scored([reward], verdict=[verdict]) for reward, verdict in [(1, 0.2), (0, 0.8), (0, math.nan)]]
    assert advantages(group, "cpo") == [near([-(0.5**0.5)]), near([0.5**0.5]), None]
    assert advantages(group, "cpo", reward_weight=1)[0] == near([0.5**0.5])
    assert estimator("cpo")(group).notes == ["left out 1 of 3 episodes: 1 had an unreadable verdict"]


def test_tcpo():
    scores = [[0.5, 0.25, 1, 1], [0.5, 0.5, 0.5], [1, 0.25, 0.25]]
    tries = [[0.1, 0, 0, 0], [0, 0, 0], [0, 0, 0]]
    group = [scored([0] * len(v), score=v, counterfactual=c) for v, c in zip(scores, tries, strict=True)]
    # At the second turn none improves. The best later scores are 1, 0.5 and 0.25, and the third has fallen.
    by_turn = [
        z([0.6, 0.5, 1]),
        z([1 - 0.375, 0.5 - 0.625, 0.25 - 0.75 - 0.75]),
        z([0.5, 0, -0.75]),
    ]
    first, second, third = zip(*by_turn, strict=True)
    assert flat(advantages(group, "tcpo")) == near([*first, 0, *second, *third])
    stays = [scored([0, 0], score=[v, 1], counterfactual=[0, 0]) for v in (1, 0.95)]
    assert [own[1] for own in advantages(stays, "tcpo")] == near([0.5**0.5, -(0.5**0.5)])
    # Once both count as solved, the second gains the bonus too, and 0.05 of progress.
    assert [own[1] for own in advantages(stays, "tcpo", solved=0.9)] == near([-(0.5**0.5), 0.5**0.5])
    assert [own[1] for own in advantages(stays, "tcpo", stay_bonus=0.01)] == near([-(0.5**0.5), 0.5**0.5])


def test_gtpo_pays_a_failure_for_code_like_a_success():
    def coded(action, reward, valid=True):
        return Episode("t", (Step("q", "", 0.0, valid=valid), Step("r", action, reward)))

    group = [coded("a b", 1.0), coded("so:\n```py\na c\n```", 0.0), coded("d", 0.0, valid=False)]
    assert flat(advantages(group, "gtpo")) == near(z([0.9, 1, 0.225, 0.25, -0.1, 0]))
    changed = advantages(group, "gtpo", gamma=0.5, alpha=1, format_penalty=2)
    assert flat(changed) == near(z([0.5, 1, 0.25, 0.5, -2, 0]))
    alike = advantages(group, "gtpo", encoder=lambda texts: [[1.0]] * len(texts))
    assert flat(alike) == near(z([0.9, 1, 0.45, 0.5, 0.35, 0.5]))


def edit(action, reward, before=""):
    """A token for each character, and an end token."""
    text = before + action
    ends = (*range(1, len(text) + 1), len(text))
    call = Call((1,), (2,) * len(ends), "s" * len(ends), text=text, signals={"offsets": ends})
    return Episode("t", (Step("code", action, reward, calls=(call,)),))


def by_token(group, **settings):
    return [credit.token_advantages[0].tolist() for credit in estimator("didpo", **settings)(group).credits]


def test_didpo_credits_each_line_against_the_steps_that_share_it():
    group = [edit("a\nb", 1.0, before="ok "), edit("a\nc", 0.0), edit("d\nb", 0.5), edit("e", 0.5)]
    # `a` has the returns 1 and 0, and `b` has 1 and 0.5.
    assert by_token(group) == [
        near([0.5, 0.5, 0.5, 1, 0.5, 0.75, 0.5]),
        near([-1, -0.5, -0.5, -0.5]),
        near([0, 0, -0.25, 0]),
        near([0, 0]),
    ]
    assert by_token(group, diff_weight=2)[1] == near([-1.5, -0.5, -0.5, -0.5])
    assert by_token(group, pairs=0)[0] == near([0.5] * 7)
    assert by_token(group, anchors=1)[0] == near([0.5, 0.5, 0.5, 1, 0.5, 0.5, 0.5])


def test_didpo_discounts_returns_and_can_pool_steps():
    late = Episode("t", edit("a", 0.0).steps + edit("b", 3.0).steps)
    # Over steps the mean R is 2. The edit `a` has the returns 1.5 and 0.
    assert by_token([late, edit("a", 0.0)], gamma=0.5, pool="steps") == [near([1.75, 1]), near([-2.75, -2])]


def test_didpo_prefers_the_anchor_with_more_mass_and_merges_near_duplicates():
    whole = [edit("a\nb\nc", 1.0), edit("a\nb\nc", 0.5), edit("a\nx", 0.0)]
    # Three lines twice score 0.037, and `a` three times 0.026, so `a` is left with one occurrence.
    assert [own[0] for own in by_token(whole)] == near([0.75, -0.25, -0.5])
    close = [edit("total = 1", 1.0), edit("total = 2", 0.0)]
    assert [by_token(close, similarity=value)[0][0] for value in (0.8, 1)] == near([1, 0.5])


@pytest.mark.parametrize("method", [method for method in methods() if method.signals], ids=lambda m: m.name)
def test_a_method_says_which_signal_it_lacks(method):
    with pytest.raises(SaltusError, match=f"{method.name} needs the signal '{method.signals[0]}'"):
        advantages([scored([0, 1]), scored([0])], method.name)


def test_keys_apply_to_any_method():
    group = [scored([reward]) for reward in (0, 1)]
    keyed = [replace(e, steps=(replace(e.steps[0], state=str(at)),)) for at, e in enumerate(group)]
    assert [estimator("gigpo", keys=keys)(keyed).metrics["merged"] for keys in ((), "observation")] == [0, 1]
    with pytest.raises(SaltusError, match="did you mean 'observation'"):
        estimator("gigpo", keys=["observations"])
    with pytest.raises(SaltusError, match="as many steps"):
        estimator("gigpo", keys=lambda group: group[1:])(keyed)


def test_a_reply_that_was_cut_off_scores_nothing():
    cut = replace(scored([0], counterfactual=[0]), ending="reply_length")
    assert flat(advantages([cut, scored([0], score=[0.5], counterfactual=[0])], "tcpo")) == near(z([0, 0.5]))


@pytest.mark.parametrize("method", ["salt", "graphgpo", "bellman"])
def test_a_missing_final_observation_is_named(method):
    group = [scored([0]), replace(scored([1]), final_observation="end")]
    assert "1 of 2 episodes lack a final_observation" in estimator(method)(group).notes[0]
    assert not estimator("gigpo")(group).notes
