"""Branches as they are played and trained."""

import asyncio
import copy
import itertools
import math
import random
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from support.games import attempts, calls_of
from support.harness import assert_learns, in_tiers, scrambled
from support.models import make_engine, random_model
from support.registered import loaded
from support.runs import Doors, metrics_of
from support.sources import (
    Hinted,
    losses,
    quick_run,
)

from saltus import SaltusError, Task, registry
from saltus.audit.costs import spending
from saltus.audit.runs import Run
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.engine.uncertainty import measures
from saltus.envs import Observation
from saltus.envs.mix import Mix
from saltus.recipe.load import load_recipe
from saltus.rollout import Arena, RolloutSettings, chat
from saltus.rollout.arena import with_settings
from saltus.rollout.fork_checks import check_forks
from saltus.rollout.settings import Role
from saltus.rollout.snapshots import Snapshots
from saltus.rollout.tree import Tree
from saltus.train.sources.branching import unmask_prefix

RULES = loaded("forks")


SHORT_WINDOWS = {"source.forks": {"window": 1, "every": 1, "alpha": 0.4}}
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
    tree = Tree(replace(attempts()[0], measure=True, snapshots=Snapshots()), 99, 1, 9, str, random.Random(0))

    def play(plans):
        tree.grow(arena.play(plans))
        return tree.latest

    return arena, tree, play, play(tree.fresh(1))[0]


@pytest.mark.parametrize("env", [Dice, Confined, Copyable])
def test_a_branch_of_a_branch_keeps_the_past_to_the_token_and_has_its_own_luck(engine, env):
    _, tree, play, first = planted(engine, env)
    [parent] = play([tree.fork(first, 1)])
    actual = play([tree.fork(parent, 2, 0, 1) for _ in range(8)])
    for episode in actual:
        assert [s.observation for s in episode.steps[:3]] == [s.observation for s in parent.steps[:3]]
        assert [c.reply for c in calls_of(episode)[:2]] == [c.reply for c in calls_of(parent)[:2]]
        ours, theirs = calls_of(episode)[2], calls_of(parent)[2]
        assert (ours.prompt, ours.reply[0], ours.origins[0]) == (theirs.prompt, theirs.reply[0], "c")
        assert ours.scored and episode.fork.place == (2, 0, 1) and episode.fork.episode == parent.id
        with torch.no_grad():
            scores = engine.score([ours], entropy=True)
        assert scores.logprobs.tolist() == pytest.approx([ours.logprobs[i] for i in ours.scored], abs=1e-4)
        entropies = [ours.signals["entropy"][i] for i in ours.scored]
        assert scores.entropies.tolist() == pytest.approx(entropies, abs=1e-4)
    assert len({episode.steps[3].observation for episode in [parent, *actual]}) == 9
    assert len({episode.steps[2].action for episode in actual}) > 1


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
    [actual] = play([tree.fork(parent, 1, 0, 1)])
    assert sorted(call.origins for call in actual.steps[1].calls) == ["cs", "ssssss"]
    assert all(call.origins == "s" * len(call.reply) for call in calls_of(unmask_prefix(actual, tree)))


def test_the_samplers_measures():
    [actual] = measures(torch.tensor([[0.5, *[0.02] * 25, 0.0]]).log()).tolist()
    assert actual == pytest.approx([2.302585, 0.346574 + 9 * 0.0782405, (0.693147 + 19 * 3.912023) / 20])


@pytest.fixture
def quick(tmp_path):
    return partial(quick_run, tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("method", "changes", "expected"),
    [
        ("arpo", {"source.forks.alpha": 1}, [True, True]),
        ("aepo", {"source.forks.probe": False, "rollout.tasks": 4}, [True, True]),
        ("at2po", {}, [True, True]),
        ("branpo", {}, [False, True]),
        ("appo", {}, [False, False]),
        ("cbpo", SHORT_WINDOWS, [False, True]),
        ("murphy", {}, [False, True]),
        ("bellman_forks", {}, [False, True]),
    ],
)
def test_each_recipe_trains_on_branches_with_its_own_mask(quick, method, changes, expected):
    metrics, episodes = quick(method, changes)
    branches = [episode for episode in episodes if episode.fork]
    assert sum(row["branches"] for row in metrics) == len(branches) > 0
    late = [losses(episode) for episode in branches if episode.fork.step or method in ("at2po", "appo")]
    assert late and all(mask == expected for mask in late)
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
    [actual] = with_settings(arena, roles={"policy": Role(trained=False)}).play([tree.fork(parent, 2)])
    assert [set(call.origins) for call in calls_of(actual)] == [{"c"}, {"c"}, {"f"}, {"f"}]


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
    with pytest.raises(SaltusError, match=r"counterfactual needs .* does not allow"):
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
    with pytest.raises(SaltusError, match=r"cluster\.server does not give"):
        load_recipe("arpo", {"cluster.server": "vllm"})
    with pytest.raises(SaltusError, match="asked for 99 episodes, with room for 4"):
        quick("arpo", {"source.forks.name": greedy})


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


MINE = """
from saltus import SaltusError
from saltus.declarations import declare


def check(recipe):
    if recipe.rollout.group_size < 4:
        raise SaltusError("peak needs groups of four")


@declare(needs=["sampler_entropy"], gives=["whole_group"], check=check)
def peak(tree, branches: int = 1):
    yield tree.fresh(1)
    [episode] = tree.sound
    place, entropy = max(tree.sampled_tokens(episode), key=lambda token: token[1])
    tree.note(episode, peak=entropy)
    yield [tree.fork(episode, *place) for _ in range(branches)]


def undeclared(tree):
    yield from peak(tree)


@declare(prevents=["groups"])
def lonely(tree):
    yield []
"""


def test_a_users_rule_has_the_powers_of_ours(quick, tmp_path):
    mine = tmp_path / "mine.py"
    mine.write_text(MINE)
    peak = {"source.forks.name": f"{mine}:peak", "source.forks.branches": 2, "train.updates": 1}
    _, episodes = quick("arpo", peak)
    assert [bool(episode.fork) for episode in episodes] == [False, True, True] * 2  # No filler is added.
    assert episodes[0].metadata["peak"] == pytest.approx(math.log(2), abs=0.2)  # There are two doors.
    for changes, said in [
        (peak | {"rollout.group_size": 3}, "peak needs groups of four"),
        (peak | {"cluster.server": "vllm"}, "the sampler's entropy"),
        ({"source.forks.name": f"{mine}:undeclared"}, r"needs @saltus\.declare"),
        ({"source.forks.name": f"{mine}:lonely", "select.name": "past_successes"}, "does not allow"),
    ]:
        with pytest.raises(SaltusError, match=said):
            quick("arpo", changes, out="refused")


def test_variants_are_compared_at_the_cost_that_all_reached():
    def run(price, successes):
        costs = {"computed_tokens": [price * (1 + i) for i in range(len(successes))]}
        return [Run(Path(), 0, {}, {}, {}, [], successes, costs, branched=True)]

    [actual] = spending({"cheap": run(1, [0] * 7 + [1] * 5), "dear": run(2, [0] * 5 + [1] * 5)})
    assert (actual.budget, actual.success, actual.target) == (12, {"cheap": [1], "dear": [0.2]}, 0.8)
    [seldom] = run(1, [1] * 10)
    [few] = spending({"once": [replace(seldom, only_branches=range(1, 10))], "always": [seldom]})
    assert few.needed == {"once": None, "always": 5}
    assert actual.needed == {"cheap": 11, "dear": 18} and "after 12 computed tokens" in str(actual)


@pytest.mark.parametrize("name", in_tiers(RECIPES))
def test_each_recipe_beats_a_scrambled_environment(name, tmp_path):
    changes = {"method": name, "train.updates": 30}
    if name == "cbpo":
        changes |= SHORT_WINDOWS
    if name == "rtpo":  # An update trains only one of the three turns.
        changes |= {"rollout.group_size": 4, "train.updates": 75}
    assert_learns("small_quiz", changes, tmp_path, margin=0.2, control=scrambled)
    assert sum(row.get("branches", row.get("retries", 0)) for row in metrics_of(tmp_path / "real")) > 0
