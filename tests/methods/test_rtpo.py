"""RTPO: one turn an update, from the last to the first."""

from functools import partial

import pytest
from support.games import calls_of
from support.runs import Doors, outcome
from support.sources import losses, quick_run, source_of
from support.trees import assert_advantages, root

from saltus import Task
from saltus.methods.rtpo.source import ReverseTurns


def test_as_it_ships_each_update_trains_one_earlier_turn():
    source, memory = source_of("rtpo", Doors, [Task("t")], tasks=1, group_size=3), {}
    masks = [list(map(losses, source.next_batch(update, memory))) for update in (1, 2, 3)]
    assert masks == [[[False, True]] * 6, [[True, False]] * 6, [[False, True]] * 6]
    group = [root("a", 1, 1), root("b", 1, 0)]
    assert_advantages(group, "rtpo", [[0.5], [-0.5]])


@pytest.fixture
def quick(tmp_path):
    return partial(quick_run, tmp_path)


def test_rtpo_goes_backwards_with_new_weights_and_resumes_between_turns(quick, tmp_path, monkeypatch):
    metrics, episodes = quick("rtpo")
    assert [(e.fork.step, losses(e)) for e in episodes] == [(1, [False, True])] * 16 + [
        (0, [True, False])
    ] * 16
    assert [row["groups"] for row in metrics] == [4, 4] and calls_of(episodes[-1])[0].version > 0
    next_batch = ReverseTurns.next_batch

    def interrupted(source, update, memory):
        if update == 2:
            raise KeyboardInterrupt
        return next_batch(source, update, memory)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ReverseTurns, "next_batch", interrupted)
        quick("rtpo", out="again")
    quick("rtpo", out="again", resume=True)
    assert outcome(tmp_path / "again") == outcome(tmp_path / "run")


def test_rtpo_has_a_group_for_each_trunk(quick):
    assert quick("rtpo", {"source.trunks": 3, "train.updates": 1})[0][0]["groups"] == 6
