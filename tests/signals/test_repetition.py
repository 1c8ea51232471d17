import numpy as np
import pytest
from support.games import Talk, dictate, play
from support.models import make_engine, random_model

from saltus.engine.tiny import tiny_tokenizer
from saltus.methods.alden.signals import repeated_share, repeats
from saltus.rollout import Arena
from saltus.signals import Means


@pytest.mark.parametrize(
    ("query", "earlier", "expected"),
    [
        ((1, 2, 3), [], [0, 0, 0]),
        ((1, 2, 3), [(4, 5)], [0, 0, 0]),
        # Both trigrams recur, and cover the tokens 1, 2, 2 and 1 times.
        ((1, 2, 3, 4), [(1, 2, 3, 4)], [1 / 6, 2 / 6, 2 / 6, 1 / 6]),
        # Each is in another query, so the overlap is a half.
        ((1, 2, 3, 4), [(1, 2, 3), (2, 3, 4)], [1 / 12, 2 / 12, 2 / 12, 1 / 12]),
        # No trigram recurs, and one bigram of three does.
        ((1, 2, 3, 4), [(9, 3, 4), (1,)], [0, 0, 1 / 6, 1 / 6]),
        ((7,), [(5, 7)], [1]),
    ],
)
def test_the_share_of_each_token(query, earlier, expected):
    assert repeated_share(query, earlier).tolist() == pytest.approx(expected)


def test_only_a_repeated_query_pays(monkeypatch):
    replies = ["search red fox", "answer red fox", "<think>red fox</think>search red fox den"]
    tokenizer = tiny_tokenizer(replies)
    engine = make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    dictate(monkeypatch, engine, *replies)
    [episode] = play(engine)
    [[first, second, third]] = repeats([episode], Means(Arena(engine, Talk), None, {}))
    assert not first.any() and not second.any() and not np.any(third[:-4])
    assert third[-4:].tolist() == pytest.approx([-0.075, -0.075, 0, 0])
    means = Means(Arena(engine, Talk), None, {})
    assert repeats([episode], means, penalty=0.6)[0][2] == pytest.approx(2 * third)
    assert not repeats([episode], means, command="answer")[0][2].any()


def test_the_query_ends_with_its_line(monkeypatch):
    """The environment reads no further, so more lines neither thin the penalty nor take it."""
    replies = ["search red fox\nold den", "search red fox\nanswer red fox", "search hen\nold den"]
    tokenizer = tiny_tokenizer(replies)
    engine = make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    dictate(monkeypatch, engine, *replies)
    [episode] = play(engine)
    [[_, second, third]] = repeats([episode], Means(Arena(engine, Talk), None, {}))
    assert second[:3].tolist() == pytest.approx([0, -0.15, -0.15]) and not second[3:].any()
    assert not third.any()
