"""The Agentic Neural Network's backward pass: critiques of the whole and of a layer change its teams."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from saltus.errors import SaltusError
from saltus.evolve.lab import Given, Lab, gain, mean_score
from saltus.evolve.method import Method, Proposal
from saltus.evolve.prompts import Note, sections
from saltus.methods.ann.agent import NETWORK
from saltus.methods.ann.network import Layer, Network, Team, as_toml, read_network
from saltus.methods.ann.revisions import HOW, revised, revision_form
from saltus.records import Episode
from saltus.rollout.forms import Text, form, one_of, some
from saltus.rollout.played import reward_of, rewarded

GLOBAL = "These layers of agents failed in this episode. Say what went wrong, and which layers are at fault."
LOCAL = "Say how this team should change: its prompts, its roles, its nodes, or what each node reads."
APPLY = f"Change the team as the critique says. {HOW}"


class ANN(Method):
    """A round is one attempt at one layer. `momentum` is how many of its earlier critiques are recalled."""

    def __init__(
        self,
        lab: Lab,
        batch: PositiveInt = 8,
        required: float = 1.0,
        attempts: PositiveInt = 3,
        momentum: NonNegativeInt = 3,
        pool: PositiveInt = 5,
    ) -> None:
        super().__init__(lab)
        if lab.agent["name"] != "teams":
            raise SaltusError('ann needs agent.name = "teams", and its teams in agent.file')
        self.batch, self.required, self.attempts, self.pool = batch, required, attempts, pool
        self.network = read_network(Path(lab.agent["file"]))
        self.earlier: dict[int, deque[str]] = defaultdict(lambda: deque(maxlen=momentum))

    def given(self, text: str) -> Given:
        return {NETWORK: text}

    def propose(self) -> Iterator[Sequence[Proposal]]:
        lab = self.lab
        for at in range(len(self.network.layers)):
            self._score(at)
        while True:
            [played] = lab.play([self.given(as_toml(self.network))], lab.fresh(self.batch))
            short = [episode for episode in rewarded(played) if reward_of(episode) < self.required]
            failure = min(short, key=reward_of, default=None)
            if failure is None or (gradient := self._blame(failure)) is None:
                yield []
                continue
            for at, layer in reversed(list(enumerate(self.network.layers))):
                if layer.name in gradient.layers:
                    yield from self._improve(at, _team_in(failure, layer), failure, gradient.critique)

    def _score(self, at: int) -> None:
        """Afresh, since a score holds only for one model, set of tasks and state of the other layers."""
        teams = self.network.layers[at].teams
        self.network = self.network.with_teams(
            at, [_scored(t, mean_score(self._forced(at, t))) for t in teams]
        )

    def _blame(self, failure: Episode) -> Any:
        layers = self.network.layers
        blamed = some(one_of(layer.name for layer in layers), len(layers))
        shown = [f"Layer {layer.name}: {layer.goal}\n{as_toml(_team_in(failure, layer))}" for layer in layers]
        prompt = sections(GLOBAL, Layers=shown, Episode=self.lab.excerpt(failure))
        return self.lab.write([prompt], form("Blame", critique=Text, layers=blamed))[0]

    def _improve(self, at: int, team: Team, failure: Episode, overall: str) -> Iterator[Sequence[Proposal]]:
        lab, layer, shown = self.lab, self.network.layers[at], as_toml(_scored(team, None))
        for _ in range(self.attempts):
            prompt = sections(
                LOCAL,
                Episode=lab.excerpt(failure),
                Critique_of_the_whole=overall,
                Earlier_critiques=list(self.earlier[at]),
                Team=f"Layer {layer.name}: {layer.goal}\n{shown}",
            )
            [local], before = lab.write([prompt], Note), self.network
            if local and (candidate := self._apply(at, team, shown, local.note)):
                self._trial = at, candidate
                critique = f"The whole: {overall}\nLayer {layer.name}: {local.note}"
                yield [Proposal(as_toml(candidate), shown, critique)]
            else:
                yield []
            accepted = self.network is not before
            if local:
                self.earlier[at].append(f"{local.note} ({'accepted' if accepted else 'rejected'})")
            if accepted:
                return

    def _apply(self, at: int, team: Team, shown: str, critique: str) -> Team | None:
        prompt = sections(APPLY, Team=shown, Earlier_critiques=list(self.earlier[at]), Critique=critique)
        if not (revision := self.lab.write([prompt], revision_form(self.network, at, team))[0]):
            return None
        try:
            candidate = revised(self.network, at, team, revision)
        except ValueError:
            self.lab.counts["invalid"] += 1
            return None
        if candidate.structure in {other.structure for other in self.network.layers[at].teams}:
            self.lab.counts["duplicate"] += 1
            return None
        return candidate

    def evaluate(self, proposals: Sequence[Proposal]) -> Sequence[float | None]:
        return [mean_score(self._forced(*self._trial)) for _ in proposals]

    def keep(self, proposal: Proposal, score: float | None) -> bool:
        """It must beat the network as it stands, and the network with that layer's best team forced."""
        at, candidate = self._trial
        layer, own = self.network.layers[at], self._forced(at, candidate)
        if min(gain(own, self._forced(at, layer.best)), gain(own, self._played(self.network))) <= 0:
            return False
        self._score(at)
        others = sorted(self.network.layers[at].teams, key=lambda team: -(team.score or 0.0))[: self.pool - 1]
        self.network = self.network.with_teams(at, [_scored(candidate, score), *others])
        return True

    def _forced(self, at: int, team: Team) -> list[Episode]:
        return self._played(self.network.with_teams(at, [team]))

    def _played(self, network: Network) -> list[Episode]:
        for at, layer in enumerate(network.layers):
            if len(layer.teams) == 1:  # No selector reads its score, which must not make it seem new.
                network = network.with_teams(at, [_scored(layer.teams[0], None)])
        return self.validated(as_toml(network))[0]

    def result(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {"file": "teams.toml"}, {"teams.toml": as_toml(self.network)}


def _scored(team: Team, score: float | None) -> Team:
    return team.model_copy(update={"score": None if score is None else round(score, 4)})


def _team_in(episode: Episode, layer: Layer) -> Team:
    """The one that played, unless it was invented on the spot."""
    name = episode.metadata.get("teams", {}).get(layer.name)
    return next((team for team in layer.teams if team.name == name), layer.best)
