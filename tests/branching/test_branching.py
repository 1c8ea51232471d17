"""Branches as they are played and trained."""

import asyncio
import copy
import itertools
import random
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from support.games import attempts, calls_of
from support.harness import assert_learns, scrambled
from support.models import make_engine, random_model
from support.registered import loaded
from support.runs import QUICK, Doors, metrics_of, outcome

from saltus import SaltusError, Task, logs, registry
from saltus.audit.costs import spending
from saltus.audit.runs import Run
from saltus.engine.tiny import tiny_tokenizer
from saltus.engine.uncertainty import measures
from saltus.envs import Observation
from saltus.envs.mix import Mix
from saltus.methods.bellman_forks import forks as by_outcome
from saltus.methods.rtpo.source import ReverseTurns
from saltus.recipe.load import load_recipe
from saltus.rollout import Arena, RolloutSettings, chat
from saltus.rollout.arena import adjusted
from saltus.rollout.fork_checks import check_forks
from saltus.rollout.settings import Role
from saltus.rollout.trails import Trail
from saltus.rollout.tree import Tree
from saltus.train import train
from saltus.train.sources.branching import _as_drawn

RULES = loaded("forks")
BUILT_IN = loaded("credit")

ROOT = Path(__file__).parents[2]
RECIPES = [
    "arpo",
    "aepo",
    "at2po",
    "branpo",
    "appo",
    "cbpo",
    "rtpo",
    "murphy",
    "feedback_retry",
    "bellman_forks",
]


class Dice:
    choices = None

    def reset(self, task, seed):
        self.turns = 0
        return Observation("roll " * 30, self.choices)

    def reseed(self, seed):
        self.draw = random.Random(seed)

    def step(self, action):
        self.turns += 1
        return Observation(str(self.draw.randrange(10**6)), self.choices), 0.0, self.turns == 4


class Confined(Dice):
    choices = ("a a", "a b", "b a", "b b")


class Copyable(Confined):
    open: ClassVar[set] = set()

    def fork(self):
        self.open.add(twin := copy.deepcopy(self))
        return twin

    def close(self):
        self.open.discard(self)


class Unseeded(Confined):
    rolls = itertools.count()

    def reseed(self, seed):
        self.draw = random.Random(next(self.rolls))


class UnseededCopyable(Unseeded, Copyable):
    side_effects = True


class Meddling(Confined):
    side_effects = True


@pytest.fixture(scope="module")
def engine():
    tokenizer = tiny_tokenizer()
    return make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)


def planted(engine, env, agent=None):
    arena = Arena(engine, env, agent or partial(chat, cut_off="send"), RolloutSettings(reply_tokens=5))
    tree = Tree(replace(attempts()[0], measure=True, trail=Trail()), 99, 1, 9, str, random.Random(0))

    def play(plans):
        tree.grow(arena.play(plans))
        return tree.latest

    return arena, tree, play, play(tree.fresh(1))[0]


@pytest.mark.parametrize("env", [Dice, Confined, Copyable])
def test_a_branch_of_a_branch_keeps_the_past_to_the_token_and_has_its_own_luck(engine, env):
    _, tree, play, first = planted(engine, env)
    [parent] = play([tree.fork(first, 1)])
    found = play([tree.fork(parent, 2, 0, 1) for _ in range(8)])
    for episode in found:
        assert [s.observation for s in episode.steps[:3]] == [s.observation for s in parent.steps[:3]]
        assert [c.reply for c in calls_of(episode)[:2]] == [c.reply for c in calls_of(parent)[:2]]
        ours, theirs = calls_of(episode)[2], calls_of(parent)[2]
        assert (ours.prompt, ours.reply[0], ours.origins[0]) == (theirs.prompt, theirs.reply[0], "c")
        assert ours.scored and episode.fork.place == (2, 0, 1) and episode.fork.episode == parent.id
        with torch.no_grad():
            scores = engine.score([ours], entropy=True)
        assert scores.logprobs.tolist() == pytest.approx([ours.logprobs[at] for at in ours.scored], abs=1e-4)
        entropies = [ours.signals["entropy"][at] for at in ours.scored]
        assert scores.entropies.tolist() == pytest.approx(entropies, abs=1e-4)
    assert len({episode.steps[3].observation for episode in [parent, *found]}) == 9
    assert len({episode.steps[2].action for episode in found}) > 1


@pytest.mark.parametrize(("env", "steps"), [(Confined, 4), (Copyable, 1)])
def test_a_prefix_is_not_computed_again(engine, env, steps):
    arena, tree, play, parent = planted(engine, env)
    arena.spent.clear()
    before = engine.network.computed
    [last] = play([tree.fork(parent, 3)])[0].steps[3].calls
    assert engine.network.computed - before <= len(last.reply) + 1 < len(last.prompt) / 10
    assert arena.spent["environment_steps"] == steps


async def gather(env, model):
    while not env.done:
        asked = [model.chat([{"role": "user", "content": str(most)}], max_tokens=most) for most in (6, 2)]
        await env.step((await asyncio.gather(*asked))[0].action)


def test_calls_that_ended_in_another_order_than_they_began_keep_their_places(engine):
    _, tree, play, parent = planted(engine, Dice, gather)
    assert [len(call.reply) for call in parent.steps[1].calls] == [2, 6]
    [found] = play([tree.fork(parent, 1, 0, 1)])
    assert sorted(call.origins for call in found.steps[1].calls) == ["cs", "ssssss"]
    assert all(call.origins == "s" * len(call.reply) for call in calls_of(_as_drawn(found, tree)))


def test_the_samplers_measures():
    [found] = measures(torch.tensor([[0.5, *[0.02] * 25, 0.0]]).log()).tolist()
    assert found == pytest.approx([2.302585, 0.346574 + 9 * 0.0782405, (0.693147 + 19 * 3.912023) / 20])


@pytest.fixture
def quick(tmp_path):
    (recipe := tmp_path / "quick.toml").write_text(QUICK)

    def run(method, changes=(), out="run", **options):
        short = {"method": method, "warmup.updates": 0, "train.updates": 2, "eval.every": 0}
        train(recipe, short | dict(changes), out=tmp_path / out, **options)
        files = sorted((tmp_path / out / "episodes").glob("*"))
        return metrics_of(tmp_path / out), [episode for file in files for episode in logs.read(file)]

    return run


def losses(episode):
    return [bool(call.scored) for call in calls_of(episode)]


@pytest.mark.parametrize(
    ("method", "changes", "expected"),
    [
        ("arpo", {"source.forks.alpha": 1}, [True, True]),
        ("aepo", {"source.forks.probe": False, "rollout.tasks": 4}, [True, True]),
        ("at2po", {}, [True, True]),
        ("branpo", {}, [False, True]),
        ("appo", {}, [False, False]),
        ("cbpo", {}, [False, True]),
        ("murphy", {}, [False, True]),
        ("bellman_forks", {}, [False, True]),
    ],
)
def test_each_recipe_trains_on_branches_with_its_own_mask(quick, method, changes, expected):
    metrics, episodes = quick(method, changes)
    branches = [episode for episode in episodes if episode.fork]
    assert sum(row["branches"] for row in metrics) == len(branches) > 0
    late = [losses(episode) for episode in branches if episode.fork.step or method in ("at2po", "appo")]
    assert late and all(own == expected for own in late)
    assert all(row["environment_steps"] == 2 * (row["episodes"] + row["replays"]) for row in metrics)


def test_a_deterministic_run_keeps_its_cache_between_rounds(quick, monkeypatch):
    costs, play = [], Arena.play

    def counted(arena, attempts):
        before = arena.engine.network.computed
        played = play(arena, attempts)
        if attempts[0].fork:
            costs.append((arena.engine.network.computed - before, len(calls_of(*played)[-1].prompt)))
        return played

    monkeypatch.setattr(Arena, "play", counted)
    quick("arpo", {"source.forks.alpha": 1, "rollout.tasks": 1})
    assert len(costs) == 2 and all(computed < prompt / 2 for computed, prompt in costs)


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


class Hinted(Doors):
    def step(self, action):
        return "shut", 0.0, True


def test_only_a_group_that_failed_tries_again_and_it_is_told_why(quick):
    metrics, episodes = quick("feedback_retry", {"env.name": Hinted, "source.rounds": 2, "train.updates": 1})
    assert [e.metadata.get("retry") for e in episodes] == [None] * 8 + [1] * 8 + [2] * 8
    assert re.fullmatch("This failed: (left|right)\nshut", episodes[-1].metadata["feedback"])
    assert len(calls_of(episodes[-1])[0].prompt) > len(calls_of(episodes[0])[0].prompt)
    metrics, _ = quick("feedback_retry", {"env.doors": ["left"], "train.updates": 1}, out="won")
    assert metrics[0]["retries"] == 0


def test_the_writer_can_give_the_feedback(quick):
    changes = {"env.name": Hinted, "source.feedback": "writer", "writer.text_chars": 12, "train.updates": 1}
    _, episodes = quick("feedback_retry", changes)
    told = [episode.metadata["feedback"] for episode in episodes if "retry" in episode.metadata]
    assert told and all(text.startswith("Feedback: ") for text in told)


@pytest.mark.parametrize(("env", "cause"), [(Unseeded, "went another way"), (Meddling, "side_effects")])
def test_an_environment_that_can_neither_fork_nor_replay_is_refused(quick, tmp_path, env, cause):
    with pytest.raises(SaltusError, match=cause):
        quick("arpo", {"env.name": env})
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_magrpos_tree_is_probed_as_any_other(quick):
    changes = {"env.name": Unseeded, "source.forks.name": "full_tree", "source.roots": 2}
    with pytest.raises(SaltusError, match="these branches need an environment that"):
        quick("bellman_forks", changes)


def test_the_copies_of_a_frozen_role_stay_copies(engine):
    arena, tree, _, parent = planted(engine, Confined)
    [found] = adjusted(arena, roles={"policy": Role(trained=False)}).play([tree.fork(parent, 2)])
    assert [set(call.origins) for call in calls_of(found)] == [{"c"}, {"c"}, {"f"}, {"f"}]


def test_each_member_of_a_mix_is_tried():
    mix = Mix({"a": Confined, "b": Unseeded}, {"a": 1, "b": 1})
    with pytest.raises(SaltusError, match="went another way"):
        check_forks(mix, [Task("a/1"), Task("a/2"), Task("b/1")], RolloutSettings(), copies=True)


class Wordy(Hinted):
    def reset(self, task, seed):
        return Observation("room " * (500 if task.id == "train 0" else 1), self.doors)

    def step(self, action):
        return "shut " * 500, 0.0, True


@pytest.mark.parametrize("method", ["arpo", "feedback_retry"])
def test_a_late_round_whose_prompts_are_all_too_long_does_not_end_the_run(quick, method):
    changes = {"env.name": Wordy, "rollout.tasks": 6, "rollout.context_tokens": 60, "train.updates": 1}
    if method == "arpo":  # The other groups fill up by forking, and leave the long one to play alone.
        changes |= {"env.name": WordyDoors, "source.forks.alpha": 1}
    assert quick(method, changes)[0][0]["ended_context_length"]


class WordyDoors(Doors):
    def reset(self, task, seed):
        self.turns = 0
        return Wordy.reset(self, task, seed)


def test_parts_that_cannot_take_branches_are_refused():
    with pytest.raises(SaltusError, match="counterfactual plays steps again"):
        load_recipe("murphy", {"credit.method": "tcpo"})
    with pytest.raises(SaltusError, match="one side only"):
        load_recipe("branpo", {"select.name": "best_and_worst", "objective.preference.weight": 1})


def test_one_that_can_only_fork_trains_and_its_copies_are_closed(quick):
    Copyable.open.clear()
    metrics, _ = quick("at2po", {"env.name": UnseededCopyable})
    assert metrics[0]["branches"] and not Copyable.open


def greedy(tree):
    yield tree.fresh(99)


def test_faulty_rules_are_named(quick):
    with pytest.raises(SaltusError, match=r"source\.forks\.alpha"):
        load_recipe("arpo", {"source.forks.alfa": 1})
    with pytest.raises(SaltusError, match="no room for a branch"):
        load_recipe("arpo", {"source.roots": 8})
    with pytest.raises(SaltusError, match="a server does not give"):
        load_recipe("arpo", {"cluster.server": "vllm"})
    with pytest.raises(SaltusError, match="asked for 99 episodes, with room for 4"):
        quick("arpo", {"source.forks.name": greedy})


def test_a_method_that_lives_in_its_agent_is_not_taken_without_it():
    with pytest.raises(SaltusError, match=r"set agent\.name = 't2po'"):
        load_recipe("quiz", {"method": "t2po"})
    assert (
        load_recipe("quiz", {"method": "eapo", "agent.name": "consulting"}).source["name"] == "fading_expert"
    )


def test_a_rule_that_never_forks_is_pointed_out(quick, caplog):
    quick("cbpo", {"source.forks.alpha": 0, "train.updates": 5})
    assert "kept no branch for 5 updates" in caplog.text


def test_the_loop_names_no_method():
    words = set(re.findall(r"\w+", (ROOT / "src/saltus/train/loop.py").read_text().lower()))
    assert not words & {
        *RECIPES,
        *BUILT_IN,
        *RULES,
        *registry.provided("source"),
        *registry.provided("agent"),
    }


def test_the_manuals_rule_trains(quick, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/branching.md").read_text(), re.DOTALL)[1]
    (mine := tmp_path / "mine.py").write_text(code)
    _, episodes = quick("bellman_forks", {"source.forks.name": f"{mine}:halfway"})
    assert {episode.fork.step for episode in episodes if episode.fork} == {1}


def test_variants_are_compared_at_the_cost_that_all_reached():
    def run(price, successes):
        costs = {"computed_tokens": [price * (1 + at) for at in range(len(successes))]}
        return [Run(Path(), 0, {}, {}, {}, [], successes, costs, branched=True)]

    [found] = spending({"cheap": run(1, [0] * 7 + [1] * 5), "dear": run(2, [0] * 5 + [1] * 5)})
    assert (found.budget, found.success, found.target) == (12, {"cheap": [1], "dear": [0.2]}, 0.8)
    [seldom] = run(1, [1] * 10)
    [few] = spending({"once": [replace(seldom, only_branches=range(1, 10))], "always": [seldom]})
    assert few.needed == {"once": None, "always": 5}
    assert found.needed == {"cheap": 11, "dear": 18} and "after 12 computed tokens" in str(found)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_beats_a_scrambled_environment(name, tmp_path):
    changes = {"method": name, "seed": 0, "objective.entropy.weight": 0.2, "train.updates": 30}
    if name == "rtpo":  # An update trains only one of the three turns.
        changes |= {"rollout.group_size": 4, "train.updates": 75}
    assert_learns(ROOT / "benchmarks/small_quiz.toml", changes, tmp_path, margin=0.2, control=scrambled)
    assert sum(row.get("branches", row.get("retries", 0)) for row in metrics_of(tmp_path / "real")) > 0


def test_least_certain_is_given_the_recipes_keys(quick, monkeypatch):
    seen, keyed = [], by_outcome.keyed
    monkeypatch.setattr(by_outcome, "keyed", lambda group, keys: seen.append(keys) or keyed(group, keys))
    quick("bellman_forks", {"credit.keys": ["observation"]})
    assert seen and all(len(keys) == 1 for keys in seen)
