"""Each selection, signal and source, against what its definition says of a small case."""

import math
from dataclasses import replace
from functools import cache
from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.games import calls_of
from support.registered import loaded

from saltus import Episode, SaltusError, Step, logs
from saltus.envs.desk import ASK, DECLINE
from saltus.methods.epo.signals import usual_entropy
from saltus.methods.irepo.selection import strengths
from saltus.methods.pivot.signals import hindsight
from saltus.recipe.load import load_recipe
from saltus.records import Call
from saltus.rollout.teachers import expert_play
from saltus.selection import paired
from saltus.signals import Means
from saltus.signals.for_objectives import rescored
from saltus.train.display import Display
from saltus.train.setup import make_arena
from saltus.train.sources.base import grouped
from saltus.train.speaking import ledger_in
from saltus.train.stages import make_source
from saltus.train.tasks import TaskOrder

BUILT_IN = loaded("select")

SMALL = {"model.name": "tiny", "deterministic": True, "rollout.tasks": 3, "rollout.group_size": 6}
select = SimpleNamespace(**BUILT_IN)


@cache
def setting(name):
    return make_arena(load_recipe(name, SMALL), Display(False))


def played(name="quiz", judge=None, teacher=None, tasks=3, size=6):
    """Episodes of the untrained model, and means whose judge is a function of a form."""
    arena, every = setting(name)
    train = every.splits["train"]
    episodes = replace(arena, teacher=teacher).play(grouped(TaskOrder(train, 0), range(tasks), size, 1))
    scripted = SimpleNamespace(fill=lambda forms: [judge(*form) for form in forms])
    return episodes, Means(arena, scripted, {task.id: task for task in train})


def made(task, *outcomes):
    """A group, from each episode's actions, a letter each, and its reward."""

    def steps(actions, reward):
        for at, action in enumerate(actions, 1):
            call = Call((9,), (ord(action),), "s")
            yield Step("?", action, reward and reward * (at == len(actions)), calls=(call,))

    return [Episode(task, tuple(steps(*outcome))) for outcome in outcomes]


def said(*episodes):
    return ["".join(step.action for step in episode.steps) for episode in episodes]


def pairs_in(selected):
    pairs = list(zip(selected[::2], selected[1::2], strict=True))
    assert pairs and len({own.group_key for own in selected}) == len(pairs)
    for pair in pairs:
        assert [own.metadata["pair"]["side"] for own in pair] == ["chosen", "rejected"]
    return [(chosen, rejected, chosen.metadata["pair"]["gap"]) for chosen, rejected in pairs]


def summary(selected):
    return [(*said(chosen, rejected), gap) for chosen, rejected, gap in pairs_in(selected)]


def logprobs(means, *calls):
    with torch.no_grad():
        return means.arena.engine.score(calls).logprobs


def text(means, ids):
    return means.arena.engine.template.decode(ids)


@pytest.fixture
def means():
    return played(tasks=0)[1]


def test_successes_are_distinct_and_the_shortest_come_first(means):
    episodes = made("t", ("abc", 1), ("a", 0), ("ab", 1), ("ab", 1), ("x", None)) + made("u", ("ab", 1))
    assert said(*select.successes(episodes, means)) == ["ab", "abc", "ab"]
    assert said(*select.successes(episodes, means, most=1)) == ["ab", "ab"]


def test_varied_keeps_the_groups_that_deviate_most(means):
    episodes = [own for top in (1, 4, 0, 2) for own in made(str(top), ("a", 0), ("b", top))]
    assert [own.task_id for own in select.varied(episodes, means, 0.5)] == ["4", "4", "2", "2"]
    assert [own.task_id for own in select.varied(episodes, means, 0.01)] == ["4", "4"]


def test_mixed_needs_a_success_and_a_known_failure(means):
    others = {"tied": 1, "unknown": None, "a": 0, "b": 0, "c": 0, "spare": 0}
    episodes = [own for task, other in others.items() for own in made(task, ("a", 1), ("b", other))]
    assert "".join(own.task_id for own in select.mixed(episodes, means)) == "aabbcc"


def test_best_and_worst_work_inwards_and_skip_ties(means):
    episodes = made("t", ("a", 1), ("b", 5), ("c", 0), ("d", 3), ("e", None)) + made("u", ("a", 1), ("b", 1))
    assert summary(select.best_and_worst(episodes, means, pairs=9)) == [("b", "c", 5), ("d", "a", 2)]


def test_a_pair_of_equal_sides_is_counted_as_dropped(means, caplog):
    assert not paired([(*made("t", ("a", 1), ("a", 0)), 1)] * 2, means)
    assert means.dropped.take() == {"dropped_pairs": 2} and caplog.text.count("sides are alike") == 1


def test_the_expert_is_chosen_over_each_episode_that_earned_less():
    episodes, means = played()
    pairs = pairs_in(select.against_expert(episodes, means))
    assert [rejected.steps for _, rejected, _ in pairs] == [own.steps for own in episodes if not own.success]
    for expert, own, gap in pairs:
        assert expert.success and gap == 1 and calls_of(expert)[0].prompt == calls_of(own)[0].prompt
    logged = select.against_expert(made("t", ("a", 0), ("b", 3), ("c", 1)), replace(means, logged=True))
    assert summary(logged) == [("b", "a", 3), ("b", "c", 2)]


def test_contrast_takes_the_least_likely_success_and_the_likeliest_failure(means):
    episodes = made("t", *zip(["a", "bc", "d", "ef", "g", "h"], [1, 1, 1, 0, 0, 0], strict=True))
    mean = {said(own)[0]: logprobs(means, *calls_of(own)).mean() for own in episodes}
    wanted = (min(["a", "bc", "d"], key=mean.get), max(["ef", "g", "h"], key=mean.get), 1)
    assert summary(select.contrast(episodes + made("u", ("a", 1), ("b", None)), means)) == [wanted]


def test_zermelos_fit_expects_as_many_wins_as_there_were():
    votes = np.array([[0, 7, 9], [2, 0, 5], [0, 4, 0.0]])
    found, counts = strengths(votes), votes + 0.5 - 0.5 * np.eye(3)
    expected = ((counts + counts.T) * found[:, None] / (found[:, None] + found)).sum(1)
    assert expected == pytest.approx(counts.sum(1))


def test_votes_are_cast_in_both_orders():
    def judge(form, questions):  # On two criteria it likes z, and on the third whichever comes first.
        liked = "A" if "Step 1: z" in form.partition("Attempt B")[0] else "B"
        return [[liked], [liked], ["A"]]

    means, episodes = played(judge=judge, tasks=0)[1], made("t", ("a", 1), ("z", 0))
    assert summary(select.voted(episodes, means)) == [("z", "a", pytest.approx(math.log(5.5 / 1.5)))]
    assert summary(select.voted(episodes, means, "reward")) == [("a", "z", pytest.approx(math.log(13)))]


@pytest.mark.parametrize("turn", [0, -1])
def test_segments_start_at_the_faulty_turn_and_are_equally_long(turn):
    def judge(form, questions):
        return [[questions[0].options[turn if "badly" in form else -1]]]

    episodes, means = played(judge=judge)
    faults = {own.steps[turn].calls[0].prompt: len(own.steps[turn:]) for own in episodes if not own.success}
    for chosen, rejected, gap in pairs_in(select.segments(episodes, means)):
        assert (prompt := calls_of(chosen)[0].prompt) == calls_of(rejected)[0].prompt and prompt in faults
        assert len(chosen.steps) == len(rejected.steps) and chosen.success and gap == 1
        assert all(call.scored for call in calls_of(chosen, rejected))


@pytest.mark.parametrize("horizon", [None, 1])
def test_resampled_pairs_are_two_tries_at_one_turn_even_if_tied(horizon):
    episodes, means = played()
    pairs = pairs_in(select.resampled(episodes, means, horizon))
    for chosen, rejected, gap in pairs:
        ours, theirs = calls_of(chosen, rejected)
        assert ours.prompt == theirs.prompt and ours.reply != theirs.reply and ours.logprobs
        assert gap == (chosen.reward - rejected.reward if horizon else chosen.success - rejected.success)
    assert {gap for *_, gap in pairs} == {0, 1}


def test_flows_go_wrong_in_a_way_that_suits_the_query():
    episodes, means = played("desk", teacher=expert_play, tasks=40, size=1)
    found = set()
    for right, wrong, _ in pairs_in(select.flows(episodes, means)):
        assert calls_of(right)[0].prompt == calls_of(wrong)[0].prompt
        found.add(tuple("call" if "order" in (a := e.steps[0].action) else a for e in (right, wrong)))
    assert found == set(permutations(["call", ASK, DECLINE], 2))
    assert not select.flows([own for own in episodes if said(own) == [DECLINE]], means)
    assert means.dropped.take()["dropped_pairs"]


def test_reversed_constraints_make_the_chosen_reply_perfect():
    episodes, means = played("rules")
    for chosen, rejected, gap in pairs_in(select.reversed_constraints(episodes, means)):
        ours, theirs = calls_of(chosen, rejected)
        prompt = text(means, ours.prompt)
        broken = [sum(f"Call it {word}." not in prompt for word in c.text.split()) for c in (ours, theirs)]
        assert ours.prompt == theirs.prompt and broken == [0, gap] and gap
    with pytest.raises(SaltusError, match="needs signals like kept"):
        select.reversed_constraints(played()[0], means)


def test_the_critic_pairs_its_better_half_with_its_worse():
    episodes, means = played()
    means = replace(means, critic=lambda tried: [[at % 6] for at in range(len(tried))])
    for chosen, rejected, gap in pairs_in(select.by_critic(episodes, means, states=2, tries=6)):
        assert calls_of(chosen)[0].prompt == calls_of(rejected)[0].prompt and 1 <= gap <= 5
    means = replace(means, critic=lambda tried: [[len(*said(own))] for own in tried])
    for chosen, rejected, gap in pairs_in(select.by_critic(episodes, means, states=4, tries=6)):
        assert len(*said(chosen)) - len(*said(rejected)) == gap > 0


def test_replayed_acts_afresh_at_remembered_states():
    episodes, means = played()
    tried = select.replayed(episodes[:6], replace(means, remembered=episodes[6:]), states=5)
    assert len(tried) == 5 and all(own.reward is None for own in tried)
    assert {call.prompt for call in calls_of(*tried)} <= {call.prompt for call in calls_of(*episodes[6:])}


def test_traced_has_the_trace_on_both_sides_of_the_ratio():
    episodes, means = played(tasks=1)
    assert select.traced(episodes, means, anchored=1)[:-1] == episodes
    *told, expert = select.traced(episodes, means, anchored=0)
    assert expert.success and "An expert" not in text(means, calls_of(expert)[0].prompt)
    for call, before in zip(calls_of(*told), calls_of(*episodes), strict=True):
        assert call.reply == before.reply and "\n".join(s.action for s in expert.steps) in text(
            means, call.prompt
        )
        assert [call.logprobs[at] for at in call.scored] == pytest.approx(logprobs(means, call), abs=1e-4)


def test_rescored_agrees_with_the_sampler():
    episodes, means = played(tasks=1)
    found = [step for episode in rescored(episodes, means) for step in episode]
    assert found == [pytest.approx(call.logprobs, abs=1e-4) for call in calls_of(*episodes)]


def test_usual_entropy_is_a_mean_over_updates_for_each_turn():
    episodes, means = played(size=1)
    with torch.no_grad():
        now = [
            float(means.arena.engine.score(calls_of(e)[:1], entropy=True).entropies.mean()) for e in episodes
        ]
    found = [usual_entropy([episode], means)[0][0] for episode in episodes]
    assert found == pytest.approx(np.cumsum(now) / [1, 2, 3], abs=1e-4)


def test_hindsight_rescores_only_failures_with_the_verdict_in_view():
    episodes, means = played(judge=lambda form, questions: [["1"], ["wrong move"]])
    assert {own.success for own in episodes} == {True, False}
    template = means.arena.engine.template
    for episode, [first, *_] in zip(episodes, hindsight(episodes, means), strict=True):
        call, seen = (
            calls_of(episode)[0],
            [*(s.observation for s in episode.steps), episode.final_observation],
        )
        hint = f"An earlier try failed at step 1: wrong move. Around it was seen:\n{seen[0]}\n{seen[1]}\n\n"
        told = replace(call, prompt=call.prompt[:1] + template.encode(hint) + call.prompt[1:])
        wanted = [math.nan] * len(call.scored) if episode.success else logprobs(means, told).tolist()
        assert [first[at] for at in call.scored] == pytest.approx(wanted, abs=1e-4, nan_ok=True)


def source_of(name, folder, changes=()):
    recipe = load_recipe(name, SMALL | dict(changes))
    return make_source(recipe, *setting("quiz"), folder, ledger_in(folder, recipe))


def test_refill_plays_until_enough_groups_are_mixed(means):
    batch = source_of("dapo", None, {"rollout.group_size": 2, "source.rounds": 50}).next_batch(1, {})
    assert len(select.mixed(batch, means)) == 6 > len(select.mixed(batch[:-6], means)) and len(batch) > 6


def test_stored_collects_once_and_gives_each_group_once_a_pass(tmp_path):
    source, memory = source_of("rft", tmp_path, {"source.tasks": 6}), {}
    batches = [own for update in (1, 2) for own in source.next_batch(update, memory)]
    stored = logs.read(tmp_path / "collected/train.jsonl")
    assert len(stored) == 36 and {own.id: own.steps for own in batches} == {
        own.id: own.steps for own in stored
    }


@pytest.mark.parametrize("logged", [False, True])
def test_one_step_pays_for_doing_what_the_expert_did(tmp_path, logged):
    experts = played(teacher=expert_play, size=1)[0]
    failures = [replace(own, task_id=f"lost {own.id}") for own in played()[0] if not own.success]
    logs.write(tmp_path / "log.jsonl", experts + failures)
    changes = {"source.file": tmp_path / "log.jsonl"} if logged else {"source.tasks": 3}
    batch = source_of("single_turn_grpo", tmp_path, changes | {"rollout.reply_tokens": 3}).next_batch(1, {})
    assert len(batch) == 18 and len({own.group_key for own in batch}) == 3
    for episode in batch:
        [step], (asked, facts) = episode.steps, episode.task_id.split(":")
        _, thing, room = facts.split(",")[int(asked)].split("-")
        wanted = f"search {thing}" if step.observation.startswith("Where") else f"answer {room}"
        assert step.reward == (step.action == wanted) and step.calls[0].scored
    assert logged or any(own.reward for own in batch)


def test_the_settings_of_selections_are_heeded():
    forms = []
    episodes, means = played(
        judge=lambda form, questions: forms.append(questions) or [["A"]] * len(questions)
    )
    assert not select.segments(episodes, means, below=0) and not forms
    select.voted(episodes[:2], means, criteria=("is kinder",))
    assert {question.label for form in forms for question in form} == {"Which is kinder"}
    episodes, means = played("desk", teacher=expert_play, tasks=20, size=1)
    wrong = said(*select.flows(episodes, means, ask="Eh?", decline="No.")[1::2])
    assert {own for own in wrong if "order" not in own} == {"Eh?", "No."}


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
