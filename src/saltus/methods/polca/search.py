"""POLCA: a priority queue of candidates, an epsilon-net on new ones, and a running summary."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from saltus.credit.embeddings import ENCODER, embed, load_encoder
from saltus.errors import SaltusError
from saltus.evolve.lab import Lab, mean_score, scores
from saltus.evolve.method import Method, Proposal
from saltus.evolve.prompts import REWRITE, Note, Rewrite, sections
from saltus.records import Episode
from saltus.rollout.played import reward_of

SUMMARISED_AT_ONCE = 5
SUMMARISE = "Revise the summary of what makes an instruction succeed or fail, in the light of these episodes."


@dataclass
class Candidate:
    episodes: list[Episode] = field(default_factory=list)
    """On training tasks. The writer never reads those of validation."""
    scores: list[float] = field(default_factory=list)
    summarised: bool = False


class POLCA(Method):
    """`exploration` is the weight of a confidence bound, for scores within `score_range`.

    The writer is `shown` so many of a parent's episodes, the worst first.
    """

    def __init__(
        self,
        lab: Lab,
        candidates: PositiveInt = 5,
        minibatch: PositiveInt = 2,
        epsilon: NonNegativeFloat = 0.1,
        encoder: str = ENCODER,
        exploration: NonNegativeFloat = 0.0,
        score_range: tuple[float, float] = (0.0, 1.0),
        least_scores: PositiveInt = 10,
        shown: PositiveInt = 2,
    ) -> None:
        super().__init__(lab)
        if score_range[0] >= score_range[1]:
            raise SaltusError("evolve.score_range is the lowest score and then the highest")
        self.candidates, self.minibatch, self.epsilon, self.encoder = candidates, minibatch, epsilon, encoder
        self.exploration, self.score_range, self.least_scores = exploration, score_range, least_scores
        self.queue, self.summary = {self.best: Candidate()}, ""
        self.shown = shown

    def propose(self) -> Iterator[Sequence[Proposal]]:
        lab = self.lab
        for number in itertools.count():
            ranked = sorted(self.queue, key=lambda text: self.priority(self.queue[text].scores, number))[::-1]
            # A short queue is filled up with copies.
            parents = list(itertools.islice(itertools.cycle(ranked), self.candidates))
            played = lab.play(list(map(self.given, parents)), lab.fresh(self.minibatch))
            for text, episodes in dict(zip(parents, played, strict=True)).items():  # Copies count once.
                self._note(text, episodes)
                self.queue[text].episodes += [e for e in episodes if not e.broken]
            self._summarise()
            prompts = [
                sections(
                    REWRITE,
                    Summary=self.summary,
                    Episodes=list(map(lab.excerpt, sorted(own, key=reward_of)[: self.shown])),
                    Instruction=text,
                )
                for text, own in zip(parents, played, strict=True)
            ]
            replies = zip(parents, lab.write(prompts, Rewrite), strict=True)
            yield self._far_apart([Proposal(r.instruction, text, self.summary) for text, r in replies if r])

    def priority(self, known: Sequence[float], number: int) -> float:
        if not known:
            return math.inf
        if not self.exploration:
            return fmean(known)
        low, high = self.score_range
        bound = fmean(known) + self.exploration * (high - low) * math.sqrt(math.log(number + 2) / len(known))
        return min(high, max(low, bound))

    def evaluate(self, proposals: Sequence[Proposal]) -> Sequence[float | None]:
        lab = self.lab
        some = lab.draw.sample(lab.validation, min(self.minibatch, len(lab.validation)))
        played = lab.validate([self.given(proposal.text) for proposal in proposals], some)
        for proposal, episodes in zip(proposals, played, strict=True):
            self._note(proposal.text, episodes)
        return list(map(mean_score, played))

    def keep(self, proposal: Proposal, score: float | None) -> bool:
        """A child need not beat its parent. It has joined the queue with its first scores."""
        return True

    def _note(self, text: str, episodes: Sequence[Episode]) -> None:
        own = self.queue.setdefault(text, Candidate())
        own.scores += [score for score in scores(episodes) if score is not None]
        proven = {
            text: own.scores for text, own in self.queue.items() if len(own.scores) >= self.least_scores
        }
        self.best = max(proven, key=lambda text: fmean(proven[text]), default=self.best)

    def _summarise(self) -> None:
        lab, shown = self.lab, []
        new = [text for text, own in self.queue.items() if own.episodes and not own.summarised]
        for text in lab.draw.sample(new, min(SUMMARISED_AT_ONCE, len(new))):
            own = self.queue[text]
            own.summarised = True
            sides = ([e for e in own.episodes if (reward_of(e) > 0) == paid] for paid in (True, False))
            shown += [f"Instruction: {text}\n{lab.excerpt(lab.draw.choice(side))}" for side in sides if side]
        if shown and (
            reply := lab.write([sections(SUMMARISE, Summary=self.summary, Episodes=shown)], Note)[0]
        ):
            self.summary = reply.note

    def _far_apart(self, proposals: list[Proposal]) -> list[Proposal]:
        """Again and again, admit the one that is farthest from all that are in, while it is over epsilon."""
        waiting = {proposal.text: proposal for proposal in proposals if proposal.text not in self.queue}
        admitted = [] if self.epsilon else list(waiting.values())
        if self.epsilon and waiting:
            texts, inside = [*self.queue, *waiting], len(self.queue)
            vectors = embed(texts, load_encoder(self.encoder))
            distances = np.linalg.norm(vectors[inside:, None] - vectors, axis=-1)
            nearest = distances[:, :inside].min(1)
            while nearest[farthest := int(nearest.argmax())] > self.epsilon:
                admitted.append(waiting[texts[inside + farthest]])
                nearest = np.minimum(nearest, distances[:, inside + farthest])
        self.lab.counts["duplicate"] += len(proposals) - len(admitted)
        return admitted
