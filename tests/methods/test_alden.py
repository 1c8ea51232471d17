"""ALDEN as it ships, its penalty on repeated queries, and its anchor against the plain model."""

import numpy as np
import pytest
import torch
from support.critics import episode_of
from support.games import Talk, calls_of, dictate, play
from support.models import gradient, make_engine, nudge, random_model, relative_error, twin
from support.selections import made, played
from support.shipped import shipped
from support.vision import picture, plain_inputs, save_vision_model
from transformers import AutoModelForImageTextToText

from saltus import Call
from saltus.credit import Credit
from saltus.engine import Engine
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.methods.alden.loss import anchor
from saltus.methods.alden.signals import repeated_share, repeats
from saltus.objectives.objective import Objective, Term
from saltus.objectives.terms import clipped, kl
from saltus.rollout import Arena
from saltus.signals import Means


def test_turns_are_discounted_and_a_tokens_penalty_stays_in_its_turn():
    recipe = shipped("alden")
    calls = [Call((1,), (2, 3), "ss", signals={"value": (0, 0), "repeats": (x, 0)}) for x in (0, -0.3, 0)]
    [credit] = recipe.credit.estimator([episode_of([1.0, 0.0, 5.0], *calls)]).credits
    assert np.concatenate(credit.value_targets) == pytest.approx([5.05, 5.05, 4.2, 4.5, 5, 5])
    assert {term.name: term.weight for term in recipe.objective.terms} == {
        "clipped": 1,
        "kl": 0.001,
        "anchor": 0.01,
    }
    assert "repeats" in recipe.signals and recipe.rollout.tasks * recipe.rollout.group_size == 64


def test_a_task_without_the_search_command_is_warned_of(caplog):
    repeats(made("t", ("a", 1)), played(tasks=0)[1])
    assert "set signals.repeats.command" in caplog.text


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


SEEN = [("one", picture(0)), ("two", picture(1)), "three"]


@pytest.mark.integration
@pytest.mark.parametrize("settings", [{}, {"batch_tokens": 11}], ids=str)
@pytest.mark.parametrize("span", ["token", "turn"])
def test_the_two_kl_terms_equal_those_of_the_plain_model(settings, span, tmp_path):
    name = save_vision_model("idefics3", tmp_path / "model")
    options = ModelSettings(name=name, lora_rank=2, top_layers=2, image_options={"do_image_splitting": False})
    engine = Engine.load(options, EngineSettings(device="cpu", **settings))
    engine.keep_reference()
    nudge(engine)
    [episode] = play(engine, lambda: Talk(SEEN, ("a", "b")))
    batch = [(episode, Credit(np.array([1.0, -2.0, 0.5])))]

    def backward(*terms):
        engine.model.zero_grad()
        metrics = Objective([Term(clipped, 1.0, {"span": span}), Term(kl, 0.1), *terms]).backward(
            engine, batch
        )
        return metrics, torch.cat([weight.grad.flatten() for weight in engine.parameters.values()])

    (without, base), (metrics, both) = backward(), backward(Term(anchor, 3.0, {"on": "images"}))
    assert metrics["kl"] == pytest.approx(without["kl"], rel=1e-3) and "observed_kl" not in without

    chat = [{"role": "system", "content": Talk.instructions}]
    for step in episode.steps:
        chat += [{"role": "user", "content": step.observation}, {"role": "assistant", "content": step.action}]
    inputs = plain_inputs(engine, chat[:-1])
    assert inputs["input_ids"].shape[1] == len(calls_of(episode)[-1].prompt)
    model = twin(engine, AutoModelForImageTextToText.from_pretrained(name), tmp_path / "adapter")
    image = model.config.image_token_id

    def logprobs():
        return model(**inputs).logits[0, :-1].log_softmax(-1)[inputs["input_ids"][0, 1:] == image, image]

    with model.disable_adapter(), torch.no_grad():
        reference = logprobs()
    lead = reference - logprobs()
    expected = (lead.exp() - lead - 1).mean()
    assert len(lead) == 8 and metrics["observed_kl"] == pytest.approx(expected.item(), rel=1e-3)
    assert metrics["loss"] - without["loss"] == pytest.approx(3 * expected.item(), rel=1e-3)
    weights = dict(model.named_parameters())
    assert (
        relative_error(both - base, gradient(3 * expected, [weights[name] for name in engine.parameters]))
        < 1e-3
    )
