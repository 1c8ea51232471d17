"""A weighted sum of terms, and its gradient over a batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from saltus.credit import Credit
from saltus.declarations import declaration_of, names_in
from saltus.engine import Engine, Scores
from saltus.engine.scoring import places_of
from saltus.errors import SaltusError, locate
from saltus.objectives import whole
from saltus.objectives.examples import Aggregation, Example, examples_of
from saltus.objectives.observed import OBSERVED, observed_examples
from saltus.objectives.tokens import SIGNAL, Tokens
from saltus.records import DEMONSTRATED, Call, Episode


@dataclass(frozen=True)
class Term:
    function: Callable[..., Tensor]
    weight: float = 1.0
    settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def needs(self) -> frozenset[str]:
        return names_in(declaration_of(self.function).needs, self.settings)

    @cached_property
    def observes(self) -> str | None:
        """Which tokens of prompts it is about; `None` if it is about replies."""
        return next((need.removeprefix(OBSERVED) for need in self.needs if need.startswith(OBSERVED)), None)

    def __call__(self, tokens: Tokens, weights: Tensor) -> Tensor:
        try:
            losses = self.function(tokens, **self.settings)
        except (torch.OutOfMemoryError, SaltusError):
            raise
        except Exception as error:
            raise SaltusError(f"the term {self.function.__name__} raised {locate(error)}") from error
        shapes = [tokens.logprobs.shape, *([()] if "batch" in self.needs else [])]
        if not isinstance(losses, Tensor) or losses.shape not in shapes:
            raise SaltusError(
                f"the term {self.function.__name__} must return a tensor with a loss for each token"
            )
        return self.weight * (weights @ losses.to(weights.dtype) if losses.ndim else losses)


@dataclass(frozen=True)
class Objective:
    terms: Sequence[Term]
    aggregation: Aggregation = "token_mean"
    invalid_penalty: float = 0.0
    """Taken off the advantage of a step whose action was not valid. Rewards stay as they are."""
    length: int = 1
    """The constant of the aggregations that divide by one."""

    def needs(self, need: str) -> bool:
        return any(need in term.needs for term in self.terms)

    @cached_property
    def signals(self) -> list[str]:
        wanted = {need for term in self.terms for need in term.needs}
        return sorted(need.removeprefix(SIGNAL) for need in wanted if need.startswith(SIGNAL))

    def backward(
        self, engine: Engine, batch: Sequence[tuple[Episode, Credit]], progress: float = 0.0
    ) -> dict[str, float]:
        """Add the batch's gradient to the weights, and return metrics; none if no token is scored."""
        examples = examples_of(batch, self.aggregation, self.invalid_penalty, self.length)
        scored = sum(len(example.advantages) for example in examples)
        if not scored or not self.terms:
            return {}
        if all("advantage" in term.needs for term in self.terms if not term.observes):
            moving = {example.episode for example in examples if any(example.advantages)}
            at_once = self.needs("batch")  # A span's ratio takes in its tokens that have no advantage.
            examples = [e for e in examples if (e.episode in moving if at_once else any(e.advantages))]
        episodes = [episode for episode, _ in batch]
        # Observations are scored in the same passes as replies, whose prompts they are part of.
        stretches: dict[str | None, range] = {}
        together: list[Example] = []
        for kind in dict.fromkeys([None, *(term.observes for term in self.terms)]):
            start = sum(len(example.advantages) for example in together)
            together += observed_examples(episodes, kind) if kind else examples
            stretches[kind] = range(start, sum(len(example.advantages) for example in together))
        calls = [call for example in together for call in example.calls]
        table, places = self._table(engine, episodes, together, calls), places_of(calls)
        metrics: dict[str, float] = defaultdict(float, loss=0.0)
        for indices, scores in self._passes(engine, calls):
            rows = engine.network.tensor([place for index in indices for place in places[index]])
            part = 0 * scores.logprobs.sum()
            for kind, stretch in stretches.items():
                if not (own := (stretch.start <= rows) & (rows < stretch.stop)).any():
                    continue
                tokens, weights = self._tokens(table[rows[own]], scores, own)
                tokens.batch, tokens.progress, tokens.rounding = episodes, progress, engine.rounding
                if self.needs("gradients"):
                    tokens.gradient_norm = _norm_of(engine, calls, scores.logprobs, weights)
                part = sum((term(tokens, weights) for term in self.terms if term.observes == kind), part)
                if not kind:
                    tokens.metrics["logprob_gap"] = (tokens.logprobs - tokens.old_logprobs).abs()
                for name, values in tokens.metrics.items():
                    metrics[f"observed_{name}" if kind else name] += values.sum().item() / len(stretch)
            part.backward()
            metrics["loss"] += part.item()
        totals = dict(metrics) if self.needs("batch") else engine.summed(metrics)
        sampled = [call for example in examples for call in example.calls if call.logprobs]
        if sampled and all(map(engine.differs_only_by_rounding, sampled)):
            engine.rounding = totals["logprob_gap"]
        return totals | {"scored_tokens": scored}

    def _passes(self, engine: Engine, calls: Sequence[Call]) -> Iterator[tuple[list[int], Scores]]:
        if calls and self.needs("batch"):
            yield from whole.as_one(engine, calls, self.needs("entropies"), self.needs("gradients"))
        elif calls:
            yield from engine.micro_batches(calls, entropy=self.needs("entropies"))

    def _table(
        self, engine: Engine, episodes: Sequence[Episode], examples: Sequence[Example], calls: Sequence[Call]
    ) -> Tensor:
        """A row for each scored token, as `_tokens` reads it."""
        rows, number = [], 0
        for example in examples:
            own = (example.weight, example.clip_scale, example.episode, example.turn)
            values = iter(zip(example.advantages, example.old_logprobs, strict=True))
            of_step = episodes[example.episode].steps[example.turn].signals
            for call in example.calls:
                number += 1
                on_policy = engine.differs_only_by_rounding(call)
                for at in call.scored:
                    row: tuple[float, ...] = (
                        math.nan,
                        *next(values),
                        *own,
                        number,
                        call.origins[at] == DEMONSTRATED,
                        on_policy,
                    )
                    for name in self.signals:
                        row += (
                            call.signals[name][at] if name in call.signals else of_step.get(name, math.nan),
                        )
                    rows.append(row)
        table = torch.tensor(rows, device=engine.network.device).view(len(rows), 10 + len(self.signals))
        if self.needs("reference_logprobs"):
            with engine.reference():
                table[:, 0] = engine.score(calls).logprobs
        return table

    def _tokens(self, rows: Tensor, scores: Scores, own: Tensor) -> tuple[Tokens, Tensor]:
        reference, advantages, old, weights, widths, episodes, turns, calls, *others = rows.T
        demonstrated, on_policy, *signals = others
        return Tokens(
            logprobs := scores.logprobs[own],
            torch.where(old.isnan(), logprobs.detach(), old),
            advantages,
            calls.long(),
            torch.full_like(old, torch.nan) if scores.entropies is None else scores.entropies[own],
            reference,
            widths,
            episodes.long(),
            turns.long(),
            demonstrated.bool(),
            dict(zip(self.signals, signals, strict=True)),
            on_policy=on_policy.bool(),
        ), weights


def _norm_of(
    engine: Engine, calls: Sequence[Call], logprobs: Tensor, weights: Tensor
) -> Callable[[Tensor], float]:
    return lambda losses: whole.gradient_norm(engine, calls, logprobs, weights @ losses)
