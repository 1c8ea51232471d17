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
from saltus.evolve.prompts import Note, Rewrite, build_prompt
from saltus.extras import require
from saltus.methods.memo.games import Openings, Positions, outcome
from saltus.methods.memo.insights import Add, Operations, apply_operations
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
    """Evolves a `population` of prompts by self-play. A round is one generation, with a tournament.

    Each prompt hosts `deals` games, each played from both sides; a share `replay` of them starts from an
    earlier opening. The best share `keep` of the prompts survives. The writer draws insights from
    `reflections` games, and from the `positions` whose results are most one-sided.
    """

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
        self.survivor_count = math.floor(keep * population)
        if not 0 < self.survivor_count < population:
            raise SaltusError("evolve.keep must keep at least one of evolve.population, and not all")
        self.population, self.deals, self.replay = population, deals, replay
        self.reflections, self.position_count = reflections, positions
        self.base, self.survivors = self.best, [self.best]
        self.bank: list[str] = []
        self.games: list[Episode] = []
        self.openings, self.positions = Openings(), Positions()

    def propose(self) -> Iterator[Sequence[Proposal]]:
        lab = self.lab
        [[first]] = lab.play([self.given(self.base)], lab.fresh(1))
        if not first.broken and not any(step.actor for step in first.steps):
            raise SaltusError(
                'memo needs a game in which the model plays both sides, as with env.opponent = "self"'
            )
        rules = lab.writer.excerpt(first, 1)
        while True:
            insight_samples = [
                lab.draw.sample(self.bank, min(INSIGHTS_SHOWN, len(self.bank)))
                for _ in range(self.population - len(self.survivors))
            ]
            prompts, reasons = [], []
            for insights in insight_samples:
                manner = "from these insights" if insights else f"in a {lab.draw.choice(STYLES)} style"
                request = WRITE.format(manner)
                prompts.append(
                    build_prompt(request, Game=rules, Base_instruction=self.base, Insights=insights)
                )
                reasons.append("\n".join(insights) or manner)
            replies = zip(lab.write(prompts, Rewrite), reasons, strict=True)
            written = [Proposal(reply.instruction, self.best, reason) for reply, reason in replies if reply]
            new = {proposal.text: proposal for proposal in written if proposal.text not in self.survivors}
            lab.counts["duplicate"] += len(written) - len(new)
            yield list(new.values())
            self._reflect()

    def evaluate(self, proposals: Sequence[Proposal]) -> Sequence[float | None]:
        """Play the tournament, and score each proposal by its rating's mean less its standard deviation."""
        from openskill.models import PlackettLuce

        prompts = [*self.survivors, *(proposal.text for proposal in proposals)]
        attempts, rater = list(self._matches(prompts)), PlackettLuce(beta=4.0)
        played = zip(attempts, self.lab.play_each(attempts), strict=True)
        games = [(attempt, game) for attempt, game in played if not game.broken]
        ratings = {prompt: rater.rating() for prompt in prompts}
        for attempt, game in games:
            self.openings.add(attempt, game)
            self.positions.add(game)
            player, opponent = attempt.given[INSTRUCTION], attempt.given[OPPONENT]
            if player != opponent:
                result = outcome(game)
                [ratings[player]], [ratings[opponent]] = rater.rate(
                    [[ratings[player]], [ratings[opponent]]], ranks=[-result + 1, result + 1]
                )
        scores = {prompt: rating.mu - rating.sigma for prompt, rating in ratings.items()}
        self.survivors = sorted(prompts, key=scores.__getitem__, reverse=True)[: self.survivor_count]
        self.best, self.games = self.survivors[0], [game for _, game in games]
        return [scores[proposal.text] for proposal in proposals]

    def keep(self, proposal: Proposal, score: float | None) -> bool:
        return proposal.text in self.survivors

    def _matches(self, prompts: Sequence[str]) -> Iterator[Attempt]:
        lab = self.lab
        for deal, (i, host) in itertools.product(range(self.deals), enumerate(prompts)):
            guest = prompts[(i + 1 + deal % max(1, len(prompts) - 1)) % len(prompts)]
            [fresh] = lab.fresh(1)
            start = (self.openings.sample(lab.draw) if lab.draw.random() < self.replay else None) or fresh
            for side, (player, opponent) in enumerate([(host, guest), (guest, host)]):
                yield replace(start, id=f"{fresh.id}/{side}", given={INSTRUCTION: player, OPPONENT: opponent})

    def _reflect(self) -> None:
        lab = self.lab
        games = lab.draw.sample(self.games, min(self.reflections, len(self.games)))
        prompts = [build_prompt(REFLECT, Game=lab.writer.excerpt(game)) for game in games]
        prompts += [
            build_prompt(STUDY, Position=text) for text in self.positions.most_decisive(self.position_count)
        ]
        new = [reply.note for reply in lab.write(prompts, Note) if reply]
        if self.bank and new:
            numbered = "\n".join(f"{number}. {insight}" for number, insight in enumerate(self.bank, 1))
            [reply] = lab.write([build_prompt(MERGE, Bank=numbered, New_insights=new)], Operations)
            if reply:
                self.bank, invalid = apply_operations(self.bank, reply.operations)
                lab.counts["invalid"] += invalid
        self.bank = self.bank or apply_operations([], [Add(do="add", insight=insight) for insight in new])[0]

    def result(self) -> tuple[dict[str, object], dict[str, str]]:
        changes, files = super().result()
        return changes, files | {"insights.txt": "".join(f"- {insight}\n" for insight in self.bank)}
