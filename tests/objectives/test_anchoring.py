"""The KL term on what the model is shown."""

import numpy as np
import pytest
import torch
from support.games import Talk, calls_of, play
from support.models import gradient, nudge, relative_error, twin
from support.vision import picture, plain_inputs, save_vision_model
from transformers import AutoModelForImageTextToText

from saltus import Call, Episode, Step
from saltus.credit import Credit
from saltus.engine import Engine
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.methods.alden.loss import anchor
from saltus.objectives.objective import Objective, Term
from saltus.objectives.observed import observed_examples
from saltus.objectives.terms import clipped, kl

SEEN = [("one", picture(0)), ("two", picture(1)), "three"]


def shown(kind, *prompts):
    steps = tuple(Step("", "", 0.0, calls=(Call(prompt, (9,), "s"),)) for prompt in prompts)
    examples = observed_examples([Episode("t", steps)], kind)
    tokens = [call.reply[at] for example in examples for call in example.calls for at in call.scored]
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
