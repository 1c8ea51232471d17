"""Which tokens a term on observations is given."""

from saltus import Call, Episode, Step
from saltus.objectives.observed import observed_examples


def shown(kind, *prompts):
    steps = tuple(Step("", "", 0.0, calls=(Call(prompt, (9,), "s"),)) for prompt in prompts)
    examples = observed_examples([Episode("t", steps)], kind)
    tokens = [call.reply[index] for example in examples for call in example.calls for index in call.scored]
    assert all(example.weight == 1 / len(tokens) for example in examples)
    return tokens


def test_each_shown_token_counts_once_and_replies_never():
    text = [(1, 2), (1, 2, 9, 3, 4), (1, 2, 9, 3, 4, 9, 5)]
    assert shown("text", *text) == shown("auto", *text) == [3, 4, 5] and shown("images", *text) == []
    mixed = [(1, -1), (1, -1, 9, 3, -2, -3), (1, -1, 9, 3, -2, -3, 9, 5)]
    assert shown("images", *mixed) == shown("auto", *mixed) == [-1, -2, -3] and shown("text", *mixed) == [
        3,
        5,
    ]
