"""MEMO: prompts that meet in a tournament, and are written afresh from a memory of insights."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from saltus.credit.contract import Fraction
from saltus.errors import SaltusError
from saltus.evolve.lab import Lab
from saltus.evolve.method import Method, Proposal
from saltus.evolve.prompts import Note, Rewrite, sections
from saltus.extras import require
from saltus.methods.memo.games import Openings, Positions, outcome
from saltus.methods.memo.insights import Add, Operations, merged
from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.prompting import INSTRUCTION, OPPONENT

INSIGHTS_SHOWN = 8
STYLES = ("bold", "cautious", "methodical", "adaptive", "calculating", "patient", "aggressive", "simple")
WRITE = "Write an instruction for a player of this game, {}."
REFLECT = "Draw one insight from this game that would help a player to win others."
STUDY = "This position was reached several times. From how each move turned out, draw one insight."
MERGE = "Merge the new insights into the bank: add what is new, edit what is flawed, remove what is wrong."


class MEMO(Method):
    """A round is a generation. In it each prompt hosts `deals` deals, each played from both sides."""

    def __init__(
        self,
        lab: Lab,
        population: Annotated[int, Field(ge=2)] = 8,
        deals: PositiveInt = 25,
        keep: Fraction = 0.25,
        replay: Fraction = 0.4,
        reflections: NonNegativeInt = 10,
        positions: NonNegativeInt = 10,
    ) -> None:
        require("evolve", "openskill")
        super().__init__(lab)
        self.elite = math.floor(keep * population)
        if not 0 < self.elite < population:
            raise SaltusError("evolve.keep must keep at least one of evolve.population, and not all")
        self.population, self.deals, self.replay = population, deals, replay
        self.reflections, self.studied = reflections, positions
        self.base, self.survivors = self.best, [self.best]
        self.bank: list[str] = []
        self.games: list[Episode] = []
        self.openings, self.positions = Openings(), Positions()

    def propose(self) -> Iterator[Sequence[Proposal]]:
        lab = self.lab
        [[first]] = lab.play([self.given(self.base)], lab.fresh(1))
        if not first.broken and not any(step.actor for step in first.steps):
            raise SaltusError(
                'memo needs a game in which the model plays both sides, as env.opponent = "self"'
            )
        rules = lab.excerpt(first, 1)
        while True:
            guides = [
                lab.draw.sample(self.bank, min(INSIGHTS_SHOWN, len(self.bank)))
                for _ in range(self.population - len(self.survivors))
            ]
            ways = [
                "from these insights" if own else f"in a {lab.draw.choice(STYLES)} style" for own in guides
            ]
            prompts = [
                sections(WRITE.format(way), Game=rules, Base_instruction=self.base, Insights=own)
                for own, way in zip(guides, ways, strict=True)
            ]
            replies = zip(lab.write(prompts, Rewrite), guides, ways, strict=True)
            written = [
                Proposal(r.instruction, self.best, "\n".join(own) or way) for r, own, way in replies if r
            ]
            new = {proposal.text: proposal for proposal in written if proposal.text not in self.survivors}
            lab.counts["duplicate"] += len(written) - len(new)
            yield list(new.values())
            self._reflect()

    def evaluate(self, proposals: Sequence[Proposal]) -> Sequence[float | None]:
        """Each one's rating, less its uncertainty."""
        from openskill.models import PlackettLuce

        prompts = [*self.survivors, *(proposal.text for proposal in proposals)]
        attempts, league = list(self._fixtures(prompts)), PlackettLuce(beta=4.0)
        played = zip(attempts, self.lab.play_each(attempts), strict=True)
        games = [(attempt, game) for attempt, game in played if not game.broken]
        ratings = {prompt: league.rating() for prompt in prompts}
        for attempt, game in games:
            self.openings.add(attempt, game)
            self.positions.add(game)
            if (own := attempt.given[INSTRUCTION]) != (other := attempt.given[OPPONENT]):
                result = outcome(game)
                [ratings[own]], [ratings[other]] = league.rate(
                    [[ratings[own]], [ratings[other]]], ranks=[-result + 1, result + 1]
                )
        merit = {prompt: rating.mu - rating.sigma for prompt, rating in ratings.items()}
        self.survivors = sorted(prompts, key=merit.__getitem__, reverse=True)[: self.elite]
        self.best, self.games = self.survivors[0], [game for _, game in games]
        return [merit[proposal.text] for proposal in proposals]

    def keep(self, proposal: Proposal, score: float | None) -> bool:
        return proposal.text in self.survivors

    def _fixtures(self, prompts: Sequence[str]) -> Iterator[Attempt]:
        lab = self.lab
        for deal, (at, host) in itertools.product(range(self.deals), enumerate(prompts)):
            guest = prompts[(at + 1 + deal % max(1, len(prompts) - 1)) % len(prompts)]
            [fresh] = lab.fresh(1)
            start = (self.openings.draw(lab.draw) if lab.draw.random() < self.replay else None) or fresh
            for side, (own, other) in enumerate([(host, guest), (guest, host)]):
                yield replace(start, id=f"{fresh.id}/{side}", given={INSTRUCTION: own, OPPONENT: other})

    def _reflect(self) -> None:
        lab = self.lab
        games = lab.draw.sample(self.games, min(self.reflections, len(self.games)))
        prompts = [sections(REFLECT, Game=lab.excerpt(game)) for game in games]
        prompts += [sections(STUDY, Position=text) for text in self.positions.telling(self.studied)]
        new = [reply.note for reply in lab.write(prompts, Note) if reply]
        if self.bank and new:
            numbered = "\n".join(f"{number}. {insight}" for number, insight in enumerate(self.bank, 1))
            if reply := lab.write([sections(MERGE, Bank=numbered, New_insights=new)], Operations)[0]:
                self.bank, stray = merged(self.bank, reply.operations)
                lab.counts["invalid"] += stray
        self.bank = self.bank or merged([], [Add(do="add", insight=insight) for insight in new])[0]

    def result(self) -> tuple[dict[str, object], dict[str, str]]:
        changes, files = super().result()
        return changes, files | {"insights.txt": "".join(f"- {insight}\n" for insight in self.bank)}
