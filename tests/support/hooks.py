"""A real engine whose sampler is told what to say, and with what entropy."""

from dataclasses import replace
from functools import partial

from saltus.engine import sampler
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.rollout import Arena, RolloutSettings
from support.games import Talk, attempts
from support.models import make_engine, random_model

[HELD_OUT] = attempts()


TRAINING = replace(HELD_OUT, group="group")


ABCD = partial(Talk, choices=tuple("abcd"))


def play(engine, agent, env=ABCD, attempt=TRAINING, **settings):
    [episode] = Arena(engine, env, agent, RolloutSettings(reply_tokens=20, **settings)).play([attempt])
    assert not episode.error
    return episode


def record(episode):
    return [[(call.text, call.role, call.origins) for call in step.calls] for step in episode.steps]


def scripted_engine(monkeypatch, *replies):
    """Each reply is a text and its tokens' entropies, of which the last holds for the rest."""
    tokenizer = tiny_tokenizer()
    engine = make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)
    waiting, spoken = list(replies), {}

    def draw(generations, hidden, head):
        for generation in generations:
            if generation not in spoken:
                spoken[generation] = waiting.pop(0)
            (text, *entropies), i = spoken[generation], len(generation.reply)
            token = (*engine.template.encode(text), engine.template.end_token)[i]
            entropy = entropies[min(i, len(entropies) - 1)]
            generation.append(token, -1.0, (entropy, entropy, 20 - entropy))

    if replies:
        monkeypatch.setattr(sampler, "sample_next_tokens", draw)
    return engine
