"""SDPO, as it ships."""

import pytest
from support.games import calls_of
from support.selections import pairs_in, played
from support.shipped import shipped


@pytest.mark.parametrize("turn", [0, -1])
def test_segments_start_at_the_faulty_turn_and_are_equally_long(turn):
    def judge(form, questions):
        return [[questions[0].options[turn if "badly" in form else -1]]]

    episodes, means = played(judge=judge)
    faults = {
        episode.steps[turn].calls[0].prompt: len(episode.steps[turn:])
        for episode in episodes
        if not episode.success
    }
    for chosen, rejected, gap in pairs_in(shipped("sdpo").select(episodes, means)):
        assert (prompt := calls_of(chosen)[0].prompt) == calls_of(rejected)[0].prompt and prompt in faults
        assert len(chosen.steps) == len(rejected.steps) and chosen.success and gap == 1
        assert all(call.scored for call in calls_of(chosen, rejected))


def test_only_poor_episodes_go_to_the_judge():
    episodes, means = played(judge=lambda form, questions: pytest.fail("the judge was asked"))
    assert not shipped("sdpo", {"select.below": 0}).select(episodes, means)
