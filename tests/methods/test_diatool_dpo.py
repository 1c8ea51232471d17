"""DiaTool-DPO, as it ships."""

from itertools import permutations

import pytest
from support.games import calls_of
from support.losses import softplus, worked
from support.selections import pairs_in, played, said
from support.shipped import shipped

from saltus.envs.desk import ASK, DECLINE
from saltus.methods.diatool_dpo import selection
from saltus.methods.diatool_dpo.turn_weights import normalised
from saltus.rollout.teachers import expert_play


def test_turn_weights_sum_to_one_and_there_is_a_margin():
    recipe = shipped("diatool_dpo")
    loss, _ = worked(recipe.objective.build(), [[[0.1], [0.2], [0.4]], [[-0.2]]])
    assert loss == pytest.approx(softplus(-0.5 * ((0.7 + 1.2 + 1.6) / 17 + 0.2 - 2)))
    assert recipe.select.name == "flows"


def test_the_weights_with_and_without_a_discount():
    assert normalised(3, 0.5) == pytest.approx([7 / 17, 6 / 17, 4 / 17])
    assert normalised(3, 1) == pytest.approx([3 / 6, 2 / 6, 1 / 6])


def test_flows_go_wrong_in_a_way_that_suits_the_query():
    episodes, means = played("desk", teacher=expert_play, tasks=40, size=1)
    flows = set()
    for right, wrong, _ in pairs_in(selection.flows(episodes, means)):
        assert calls_of(right)[0].prompt == calls_of(wrong)[0].prompt
        flows.add(tuple("call" if "order" in (a := e.steps[0].action) else a for e in (right, wrong)))
    assert flows == set(permutations(["call", ASK, DECLINE], 2))
    assert not selection.flows([episode for episode in episodes if said(episode) == [DECLINE]], means)
    assert means.dropped.take()["dropped_pairs"]


def test_the_words_of_the_wrong_replies_can_be_set():
    episodes, means = played("desk", teacher=expert_play, tasks=20, size=1)
    wrong = said(*selection.flows(episodes, means, ask="Eh?", decline="No.")[1::2])
    assert {reply for reply in wrong if "order" not in reply} == {"Eh?", "No."}
