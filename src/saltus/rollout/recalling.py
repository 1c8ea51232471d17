"""In a fork, the model's replies are taken from the parent, up to the first token that is drawn anew."""

from dataclasses import replace

from saltus.engine.generation import Request
from saltus.engine.template import Template
from saltus.records import COPIED, Call
from saltus.rollout.game import Game


def recall(game: Game, request: Request) -> tuple[Call, int] | None:
    """The parent's answer to this request, and how many of its tokens to keep; nothing past the fork."""
    fork, at = game.attempt.fork, len(game.steps)
    if not fork or not (game.recorded or (at, 0, 0) < fork.place):
        return None
    calls = fork.parent.steps[at].calls
    # An agent may ask the same thing twice in a step, and then gets each reply in turn.
    alike = [number for number, call in enumerate(calls) if _answers(call, request)]
    asked = sum(_answers(call, request) for call in game.calls)
    if asked >= len(alike):
        if game.recorded or (at, len(game.calls), 0) < fork.place:
            raise game.divergence("the agent")
        return None
    # By the parent's order, since calls that were made side by side may have ended in another.
    call = calls[number := alike[asked]]
    if game.recorded or number < fork.call:
        return call, len(call.reply)
    return (call, fork.token) if number == fork.call else None


def _answers(call: Call, request: Request) -> bool:
    return (call.prompt, call.choices) == (request.prompt, request.choices)


def rest_of(request: Request, call: Call, kept: int) -> Request:
    """The request for what follows the first tokens of the call's reply."""
    start = call.reply[:kept]
    choices = request.choices and tuple(own[kept:] for own in request.choices if own[:kept] == start)
    return replace(
        request, prompt=request.prompt + start, choices=choices, max_tokens=request.max_tokens - kept
    )


def spliced(call: Call, kept: int, rest: Call, template: Template) -> Call:
    """One call, of the first tokens of `call` and then `rest`."""
    reply = call.reply[:kept] + rest.reply
    return replace(
        rest,
        prompt=call.prompt,
        reply=reply,
        origins=COPIED * kept + rest.origins,
        logprobs=call.logprobs[:kept] + rest.logprobs,
        text=template.decode(template.without_end(reply)),
        choices=call.choices,
        signals={
            name: call.signals[name][:kept] + own
            for name, own in rest.signals.items()
            if name in call.signals
        },
    )
