"""What selections, signals and sources share, on small cases."""

from types import SimpleNamespace

import pytest
from support.games import calls_of
from support.registered import loaded
from support.selections import made, played, said, source_of

from saltus import Episode, SaltusError, Step, logs
from saltus.selection import paired
from saltus.signals.rescoring import rescored

BUILT_IN = loaded("select")

select = SimpleNamespace(**BUILT_IN)


@pytest.fixture
def means():
    return played(tasks=0)[1]


def test_a_pair_of_equal_sides_is_counted_as_dropped(means, caplog):
    assert not paired([(*made("t", ("a", 1), ("a", 0)), 1)] * 2, means)
    assert means.dropped.take() == {"dropped_pairs": 2} and caplog.text.count("sides are identical") == 1


def test_rescored_agrees_with_the_sampler():
    episodes, means = played(tasks=1)
    actual = [step for episode in rescored(episodes, means) for step in episode]
    assert actual == [pytest.approx(call.logprobs, abs=1e-4) for call in calls_of(*episodes)]


def test_stored_collects_once_and_gives_each_group_once_a_pass(tmp_path):
    source, memory = source_of("rft", tmp_path, {"source.tasks": 6}), {}
    batches = [episode for update in (1, 2) for episode in source.next_batch(update, memory)]
    stored = logs.read(tmp_path / "collected/train.jsonl")
    assert len(stored) == 36 and {episode.id: episode.steps for episode in batches} == {
        episode.id: episode.steps for episode in stored
    }


@pytest.mark.parametrize(
    ("settings", "replays"), [({}, 1), ({"above": 0.5}, 0), ({"below": 0.03}, 0), ({"spread": 0.03}, 0)]
)
def test_what_counts_as_a_past_success_and_as_a_failed_group(settings, replays, means):
    select.past_successes(made("t", ("a", 0.5), ("b", 0)), means, **settings)
    again = select.past_successes(made("t", ("c", 0.08), ("d", 0)), means, **settings)
    assert said(*again) == ["a" if replays else "c", "d"]


def test_a_damaged_share_of_successes_is_named(tmp_path):
    source = source_of("rc_grpo", tmp_path)
    (tmp_path / "collected").mkdir()
    for text in ("", "[]", "7"):
        (tmp_path / "collected/high_share.json").write_text(text)
        with pytest.raises(SaltusError, match=r"high_share\.json is damaged"):
            source.next_batch(1, {})


@pytest.mark.parametrize("thoughts", [False, True])
def test_a_logs_thoughts_are_imitated_on_request(thoughts, tmp_path):
    logs.write(tmp_path / "log.jsonl", [Episode("t", (Step("hall", "north", 1.0, thought="hm"),))])
    source = source_of("sft", tmp_path, {"source.file": tmp_path / "log.jsonl", "source.thoughts": thoughts})
    assert ("<think>hm" in calls_of(*source.next_batch(1, {}))[0].text) == thoughts
