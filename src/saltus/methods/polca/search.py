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
from saltus.evolve.lab import Lab, episode_scores, mean_score
from saltus.evolve.method import Method, Proposal
from saltus.evolve.prompts import REWRITE, Note, Rewrite, build_prompt
from saltus.records import Episode
from saltus.rollout.played import reward_of
from saltus.rollout.tree import take_cyclically

SUMMARISED_AT_ONCE = 5
SUMMARISE = "Revise the summary of what makes an instruction succeed or fail, in the light of these episodes."


@dataclass
class Candidate:
    episodes: list[Episode] = field(default_factory=list)
    """Its training episodes. The writer never reads those of validation."""
    scores: list[float] = field(default_factory=list)
    summarised: bool = False


class POLCA(Method):
    """Searches for an instruction. Each round, the best `candidates` play a `minibatch` and are rewritten.

    `exploration` weighs an upper confidence bound, for scores within `score_range`. The writer is `shown` so
    many of a parent's episodes, the worst first. A rewrite is admitted if its embedding by `encoder` is over
    `epsilon` from all others; with 0, any new text is. The result has at least `least_scores` scores.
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
        for round_index in itertools.count():
            ranked = sorted(self.queue, key=lambda text: self.priority(self.queue[text].scores, round_index))[
                ::-1
            ]
            parents = take_cyclically(ranked, self.candidates)  # A short queue is filled up with copies.
            played = lab.play(list(map(self.given, parents)), lab.fresh(self.minibatch))
            for text, episodes in dict(zip(parents, played, strict=True)).items():  # Copies count once.
                self._record(text, episodes)
                self.queue[text].episodes += [e for e in episodes if not e.broken]
            self._summarise()
            prompts = [
                build_prompt(
                    REWRITE,
                    Summary=self.summary,
                    Episodes=list(map(lab.writer.excerpt, sorted(episodes, key=reward_of)[: self.shown])),
                    Instruction=text,
                )
                for text, episodes in zip(parents, played, strict=True)
            ]
            replies = zip(parents, lab.write(prompts, Rewrite), strict=True)
            yield self._epsilon_net([Proposal(r.instruction, text, self.summary) for text, r in replies if r])

    def priority(self, scores: Sequence[float], round_index: int) -> float:
        if not scores:
            return math.inf
        if not self.exploration:
            return fmean(scores)
        low, high = self.score_range
        bound = fmean(scores) + self.exploration * (high - low) * math.sqrt(
            math.log(round_index + 2) / len(scores)
        )
        return min(high, max(low, bound))

    def evaluate(self, proposals: Sequence[Proposal]) -> Sequence[float | None]:
        lab = self.lab
        attempts = lab.draw.sample(lab.validation, min(self.minibatch, len(lab.validation)))
        played = lab.validate([self.given(proposal.text) for proposal in proposals], attempts)
        for proposal, episodes in zip(proposals, played, strict=True):
            self._record(proposal.text, episodes)
        return list(map(mean_score, played))

    def keep(self, proposal: Proposal, score: float | None) -> bool:
        """A child need not beat its parent. It has joined the queue with its first scores."""
        return True

    def _record(self, text: str, episodes: Sequence[Episode]) -> None:
        candidate = self.queue.setdefault(text, Candidate())
        candidate.scores += [score for score in episode_scores(episodes) if score is not None]
        proven = {text: c.scores for text, c in self.queue.items() if len(c.scores) >= self.least_scores}
        self.best = max(proven, key=lambda text: fmean(proven[text]), default=self.best)

    def _summarise(self) -> None:
        lab, shown = self.lab, []
        new = [text for text, c in self.queue.items() if c.episodes and not c.summarised]
        for text in lab.draw.sample(new, min(SUMMARISED_AT_ONCE, len(new))):
            candidate = self.queue[text]
            candidate.summarised = True
            sides = ([e for e in candidate.episodes if (reward_of(e) > 0) == won] for won in (True, False))
            shown += [
                f"Instruction: {text}\n{lab.writer.excerpt(lab.draw.choice(side))}" for side in sides if side
            ]
        if shown:
            [reply] = lab.write([build_prompt(SUMMARISE, Summary=self.summary, Episodes=shown)], Note)
            self.summary = reply.note if reply else self.summary

    def _epsilon_net(self, proposals: list[Proposal]) -> list[Proposal]:
        """Admit proposals by farthest-point sampling, while their distance to the queue is over epsilon."""
        waiting = {proposal.text: proposal for proposal in proposals if proposal.text not in self.queue}
        admitted = [] if self.epsilon else list(waiting.values())
        if self.epsilon and waiting:
            texts, queued = [*self.queue, *waiting], len(self.queue)
            vectors = embed(texts, load_encoder(self.encoder))
            distances = np.linalg.norm(vectors[queued:, None] - vectors, axis=-1)
            nearest = distances[:, :queued].min(1)
            while nearest.max() > self.epsilon:
                farthest = int(nearest.argmax())
                admitted.append(waiting[texts[queued + farthest]])
                nearest = np.minimum(nearest, distances[:, queued + farthest])
        self.lab.counts["duplicate"] += len(proposals) - len(admitted)
        return admitted
