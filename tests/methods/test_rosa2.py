"""ROSA2 rewrites the request, besides taking ROSA's step on the weights."""

from functools import partial

from support.games import Talk, calls_of, play
from support.models import make_engine
from support.shipped import shipped


def test_rosa2_shows_its_rewrite_and_moves_the_weights():
    engine, agent = make_engine(lora_rank=2), shipped("rosa2", {"agent.rewrite_tokens": 5}).agent
    [episode] = play(engine, partial(Talk, ["make tea", "no sugar"], ("a", "b")), agent=agent)
    _, rewrite, second = calls_of(episode)
    asked, told = (engine.template.decode(call.prompt) for call in (rewrite, second))
    assert rewrite.role == "rewriter" and "Request: make tea" in asked and "Feedback: no sugar" in asked
    assert rewrite.text.strip() and f"no sugar\n\n{rewrite.text.strip()}" in told and second.adapter


def test_it_ships_with_room_for_a_real_request():
    assert [shipped(name).agent.settings["rewrite_tokens"] for name in ("rosa", "rosa2")] == [0, 256]
