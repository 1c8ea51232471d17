import json
import subprocess
from pathlib import Path

import pytest
from support.third_party import OTHER_PYTHON, scripted

import saltus

pytestmark = pytest.mark.slow

# GEM is slow to import, so one process of its own Python answers most of the questions.
PROBE = """
import json, sys
sys.path.insert(0, sys.argv[1])
import nltk
from saltus.envs.adapters.gem import GEM
from saltus.errors import SaltusError

nltk.download = lambda *names: sys.exit("it asked for a download")
nltk.data.path.clear()

def refusal(*settings):
    try:
        GEM(*settings).tasks("train")
    except SaltusError as error:
        return str(error)

def questions(split):
    return [env.reset(task, 0).content for task in env.tasks(split)[:60]]

env = GEM("rg:leg_counting")
found = {"train": questions("train"), "test": questions("test")}
answers = ["\\\\boxed{%s}" % env.game.data["answer"], "\\\\boxed{-1}", "no idea"]
found["puzzle"] = [(o.success, o.valid, o.terminated) for o in map(env.step, answers)]
found["refusals"] = [
    refusal("rg:countdown"), refusal("code:CodeContest"), refusal("game:Hangman-v0-easy"),
    refusal("game:Sudoku-v0-eazy"), refusal("game:GuessTheNumber-v0-easy", {"max_turn": 2}),
]
env = GEM("game:Sudoku-v0-easy")
found["board"] = env.reset(env.tasks("train")[0], 0).content
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def probed():
    source = Path(saltus.__file__).parents[1]
    return json.loads(subprocess.check_output([OTHER_PYTHON, "-c", PROBE, source]))


def test_a_win_a_near_miss_and_bad_moves_are_told_apart():
    guesses = [[f"\\boxed{{{number}}}"] for number in (1, 2, 3, 9)]
    options = {"min_number": 1, "max_number": 3, "max_turns": 1}
    *legal, outside, malformed = scripted("gem", [*guesses, ["two"]], python=OTHER_PYTHON, options=options)
    [won] = [episode for episode in legal if episode.success]
    missed = [episode for episode in legal if not episode.success]
    assert (won.reward, won.ending) == (1, "finished") and all(e.steps[0].valid for e in legal)
    assert {episode.ending for episode in missed} == {"turn_limit"} and max(e.reward for e in missed) == 0.5
    assert [(e.steps[0].valid, e.reward) for e in (outside, malformed)] == [(False, 0), (False, -0.1)]


def test_puzzles_are_scored_and_their_splits_hold_other_questions(probed):
    assert probed["puzzle"] == [[True, True, True], [False, True, True], [False, False, True]]
    assert len(set(probed["train"] + probed["test"])) == 120


def test_the_board_in_the_suffix_is_shown(probed):
    assert "R1" in probed["board"]


def test_what_would_run_code_or_download_is_refused_as_are_mistakes(probed):
    causes = ["run an answer as code", "runs code", "nltk.downloader words", "did you mean", "'max_turns'"]
    for cause, refusal in zip(causes, probed["refusals"], strict=True):
        assert cause in refusal
