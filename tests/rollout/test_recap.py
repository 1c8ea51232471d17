from functools import partial

import pytest
from support.games import Talk, calls_of, dictate, play
from support.models import make_engine

from saltus.rollout.recap import recap


@pytest.mark.parametrize("history", [0, 1, 5])
def test_one_message_recalls_actions_without_their_reasoning(monkeypatch, history):
    engine = make_engine()
    dictate(monkeypatch, engine, *(f"<think>hmm</think><action>go {n}</action>" for n in "abc"))
    env, agent = partial(Talk, choices=("left", "right")), partial(recap, history=history)
    [episode] = play(engine, env, agent=agent, reply_tokens=60)
    assert [step.action for step in episode.steps] == ["go a", "go b", "go c"]
    prompt = engine.template.decode(calls_of(episode)[-1].prompt)
    assert (
        "Now, at step 3, you see: three\n\nPossible actions:\nleft\nright" in prompt and "hmm" not in prompt
    )
    recalled = ["At step 2 you saw: two\nYou did: go b", "At step 1 you saw: one\nYou did: go a"]
    assert [line for line in recalled if line in prompt] == recalled[:history]
