"""The agent that runs a network of teams: at each step, one team of each layer."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from saltus.aio import gather
from saltus.engine.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.methods.ann.network import (
    TASK,
    VARIABLE,
    Layer,
    Network,
    Node,
    Team,
    as_toml,
    parse_network,
    read_network,
)
from saltus.methods.ann.revisions import HOW, revised, revision_form
from saltus.records import as_text, images_in
from saltus.rollout.forms import read_form, schema_of
from saltus.rollout.game import Game
from saltus.rollout.policy import Policy
from saltus.rollout.replies import Reply

NETWORK = "network"
"""The key of `Attempt.given` for a text that stands in for the file."""
NEW = "a new team"
INVENTION_TOKENS, INVENTION_CHARS = 1024, 300


async def in_teams(
    env: Game, model: Policy, file: Path, select: Literal["model", "best"] = "model", invent: bool = False
) -> None:
    """The last layer's output is the action.

    The model picks each layer's team, or the best-scoring one is taken. With `invent`, the model may also
    make a team for the task at hand.
    """
    text = env.attempt.given.get(NETWORK)
    network = parse_network(text) if text else read_network(file)
    forward, history = _Forward(env, model, network, select == "model", invent), list[str]()
    while not env.done:
        if images_in(env.observation.content):
            raise SaltusError("a team's prompts are text, and the environment shows an image")
        history.append(as_text(env.observation.content))
        known = {TASK: "\n".join(history)}
        for at, layer in enumerate(network.layers):
            team = await forward.pick(at, known)
            env.details.setdefault("teams", {})[layer.name] = team.name
            output = await forward.run(layer, team, known)
            known[layer.name] = output.content or output.action
        history.append(f"> {output.action}")
        await env.step(output.action)


@dataclass(frozen=True)
class _Forward:
    env: Game
    model: Policy
    network: Network
    model_selects: bool
    invent: bool

    async def pick(self, at: int, known: Mapping[str, str]) -> Team:
        layer = self.network.layers[at]
        pool = {team.name: team for team in layer.teams}
        names = [*(pool if self.model_selects else [layer.best.name]), *([NEW] if self.invent else [])]
        if len(names) == 1:
            return layer.best
        listed = [
            f"{name}: {team.description}" + ("" if team.score is None else f" (score {team.score:.2f})")
            for name, team in pool.items()
            if name in names
        ]
        situation = [*_labelled(known), f"Next: {layer.goal}"]
        question = _said(*situation, "\n".join(listed), "Which team should do it?")
        reply = await self.model.chat([question], choices=names, role=f"{layer.name} selector")
        if (name := reply.action.strip(" .`*\"'")) != NEW or not self.invent:
            return pool[name] if name in names else layer.best
        form = revision_form(self.network, at, layer.best)
        reply = await self.model.chat(
            [_said(*situation, as_toml(layer.best), f"Adapt this team to the task. {HOW}")],
            schema=schema_of(form, INVENTION_CHARS),
            max_tokens=INVENTION_TOKENS,
            role=f"{layer.name} designer",
        )
        self.env.signals["invented"] = 0.0
        with suppress(ValueError):
            if not isinstance(revision := read_form(reply.text, form), str):
                team = revised(self.network, at, layer.best, revision)
                self.env.signals["invented"] = 1.0
                return team
        return layer.best

    async def run(self, layer: Layer, team: Team, outside: Mapping[str, str]) -> Reply:
        known, replies = dict(outside), dict[str, Reply]()
        for wave in team.waves():
            acting = team.output if layer is self.network.layers[-1] else ()
            said = await gather(self._ask(layer, node, known, node.id in acting) for node in wave)
            for node, reply in zip(wave, said, strict=True):
                replies[node.id], known[node.id] = reply, reply.content or reply.action
        return _majority([replies[name] for name in team.output], self.network.vote_on)

    async def _ask(self, layer: Layer, node: Node, known: Mapping[str, str], acts: bool) -> Reply:
        placed, seen = VARIABLE.findall(node.prompt), self.env.observation
        others = {name: known[name] for name in node.inputs if name not in placed}
        inputs = [known[TASK]] if list(others) == [TASK] else _labelled(others)
        system = "\n".join(filter(None, [node.role, self.env.instructions]))
        messages = [_said(*inputs, VARIABLE.sub(lambda name: known[name[1]], node.prompt))]
        return await self.model.chat(
            [{"role": "system", "content": system}, *messages] if system else messages,
            choices=seen.choices if acts else None,
            tools=seen.tools if acts else None,
            role=f"{layer.name}/{node.id}",
        )


def _majority(replies: Sequence[Reply], pattern: str | None) -> Reply:
    """A tie goes to the first. A reply in which the pattern finds nothing has no vote."""
    ballots = [
        [None, *re.findall(pattern, reply.action)][-1] if pattern else " ".join(reply.action.lower().split())
        for reply in replies
    ]
    votes = Counter(ballot for ballot in ballots if ballot is not None)
    return replies[ballots.index(votes.most_common(1)[0][0]) if votes else 0]


def _labelled(inputs: Mapping[str, str]) -> list[str]:
    return [f"{name}: {text}" for name, text in inputs.items()]


def _said(*paragraphs: str) -> Message:
    return {"role": "user", "content": "\n\n".join(filter(None, paragraphs))}
