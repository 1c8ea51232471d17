"""The Agentic Neural Network's backward pass: critiques of the whole and of a layer change its teams."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from saltus.declarations import declare
from saltus.errors import SaltusError
from saltus.evolve.lab import Given, Lab, gain, mean_score
from saltus.evolve.method import Method, Proposal
from saltus.evolve.prompts import Note, build_prompt
from saltus.methods.ann.agent import NETWORK
from saltus.methods.ann.network import Layer, Network, Team, as_toml, read_network
from saltus.methods.ann.revisions import HOW_TO_REVISE, revised, revision_form
from saltus.recipe.schema import Recipe
from saltus.records import Episode
from saltus.rollout.forms import Text, form, one_of, some
from saltus.rollout.played import reward_of, rewarded

GLOBAL = "These layers of agents failed in this episode. Say what went wrong, and which layers are at fault."
LOCAL = "Say how this team should change: its prompts, its roles, its nodes, or what each node reads."
APPLY = f"Change the team as the critique says. {HOW_TO_REVISE}"


def _check(recipe: Recipe) -> None:
    if recipe.agent.name != "teams":
        raise SaltusError('ann needs agent.name = "teams", and its teams in agent.file')


@declare(check=_check)
class ANN(Method):
    """Improves a network of teams by critiques. A round is one attempt to change one layer.

    The network plays a `batch` of tasks, and the worst episode that scored under `required` is critiqued.
    Each layer at fault gets up to `attempts`, which see its last `momentum` critiques. A layer keeps its best
    `pool` teams.
    """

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
        self.batch, self.required, self.attempts, self.pool = batch, required, attempts, pool
        self.network = read_network(Path(lab.agent["file"]))
        self.critiques: dict[int, deque[str]] = defaultdict(lambda: deque(maxlen=momentum))

    def given(self, text: str) -> Given:
        return {NETWORK: text}

    def propose(self) -> Iterator[Sequence[Proposal]]:
        lab = self.lab
        for depth in range(len(self.network.layers)):
            self._score(depth)
        while True:
            [episodes] = lab.play([self.given(as_toml(self.network))], lab.fresh(self.batch))
            failures = [episode for episode in rewarded(episodes) if reward_of(episode) < self.required]
            failure = min(failures, key=reward_of, default=None)
            gradient = self.blame([failure])[0] if failure else None
            if failure is None or gradient is None:
                yield []
                continue
            for depth, layer in reversed(list(enumerate(self.network.layers))):
                if layer.name in gradient.layers:
                    yield from self._improve(depth, _team_in(failure, layer), failure, gradient.critique)

    def _score(self, depth: int) -> None:
        """Score a layer's teams anew: a score holds for one model, set of tasks and state of the others."""
        teams = self.network.layers[depth].teams
        self.network = self.network.with_teams(
            depth, [_with_score(t, mean_score(self._validate_team(depth, t))) for t in teams]
        )

    def blame(self, failures: Sequence[Episode]) -> list[Any]:
        """Ask for each global textual gradient: a `critique` of the episode, and the `layers` at fault."""
        layers = self.network.layers
        blamed = some(one_of(layer.name for layer in layers), len(layers))
        prompts = [
            build_prompt(
                GLOBAL,
                Layers=[_describe(layer, _team_in(failure, layer)) for layer in layers],
                Episode=self.lab.writer.excerpt(failure),
            )
            for failure in failures
        ]
        return self.lab.write(prompts, form("Blame", critique=Text, layers=blamed))

    def critique(self, depth: int, failure: Episode, overall: str) -> str | None:
        """Ask for the local textual gradient: how the team that played this layer should change."""
        layer = self.network.layers[depth]
        prompt = build_prompt(
            LOCAL,
            Episode=self.lab.writer.excerpt(failure),
            Critique_of_the_whole=overall,
            Earlier_critiques=list(self.critiques[depth]),
            Team=_describe(layer, _with_score(_team_in(failure, layer), None)),
        )
        [reply] = self.lab.write([prompt], Note)
        return reply.note if reply else None

    def _improve(
        self, depth: int, team: Team, failure: Episode, overall: str
    ) -> Iterator[Sequence[Proposal]]:
        layer, description = self.network.layers[depth], as_toml(_with_score(team, None))
        for _ in range(self.attempts):
            local, before = self.critique(depth, failure, overall), self.network
            candidate = self._apply(depth, team, description, local) if local else None
            if local and candidate:
                self._trial = depth, candidate
                critique = f"The whole: {overall}\nLayer {layer.name}: {local}"
                yield [Proposal(as_toml(candidate), description, critique)]
            else:
                yield []
            accepted = self.network is not before
            if local:
                self.critiques[depth].append(f"{local} ({'accepted' if accepted else 'rejected'})")
            if accepted:
                return

    def _apply(self, depth: int, team: Team, description: str, critique: str) -> Team | None:
        prompt = build_prompt(
            APPLY, Team=description, Earlier_critiques=list(self.critiques[depth]), Critique=critique
        )
        [revision] = self.lab.write([prompt], revision_form(self.network, depth, team))
        if not revision:
            return None
        try:
            candidate = revised(self.network, depth, team, revision)
        except ValueError:
            self.lab.counts["invalid"] += 1
            return None
        if candidate.structure in {other.structure for other in self.network.layers[depth].teams}:
            self.lab.counts["duplicate"] += 1
            return None
        return candidate

    def evaluate(self, proposals: Sequence[Proposal]) -> Sequence[float | None]:
        return [mean_score(self._validate_team(*self._trial)) for _ in proposals]

    def keep(self, proposal: Proposal, score: float | None) -> bool:
        """A candidate must beat the network both as it stands and with that layer's best team forced."""
        depth, candidate = self._trial
        layer, episodes = self.network.layers[depth], self._validate_team(depth, candidate)
        if (
            min(
                gain(episodes, self._validate_team(depth, layer.best)),
                gain(episodes, self._validate(self.network)),
            )
            <= 0
        ):
            return False
        self._score(depth)
        others = sorted(self.network.layers[depth].teams, key=lambda team: -(team.score or 0.0))[
            : self.pool - 1
        ]
        self.network = self.network.with_teams(depth, [_with_score(candidate, score), *others])
        return True

    def _validate_team(self, depth: int, team: Team) -> list[Episode]:
        """Validate the network with this team as the only one in its layer."""
        return self._validate(self.network.with_teams(depth, [team]))

    def _validate(self, network: Network) -> list[Episode]:
        for depth, layer in enumerate(network.layers):
            if len(layer.teams) == 1:  # No selector reads its score, which must not make it seem new.
                network = network.with_teams(depth, [_with_score(layer.teams[0], None)])
        return self.validated(as_toml(network))[0]

    def result(self) -> tuple[dict[str, Any], dict[str, str]]:
        return {"file": "teams.toml"}, {"teams.toml": as_toml(self.network)}


def _with_score(team: Team, score: float | None) -> Team:
    return team.model_copy(update={"score": None if score is None else round(score, 4)})


def _describe(layer: Layer, team: Team) -> str:
    return f"Layer {layer.name}: {layer.goal}\n{as_toml(team)}"


def _team_in(episode: Episode, layer: Layer) -> Team:
    """Return the team that played this layer, or its best if that one was invented on the spot."""
    name = episode.metadata.get("teams", {}).get(layer.name)
    return next((team for team in layer.teams if team.name == name), layer.best)
