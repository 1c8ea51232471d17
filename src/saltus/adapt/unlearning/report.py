"""What is left of the unwanted knowledge, asked for in several ways."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from saltus.adapt import pairs
from saltus.adapt.fitting import descend
from saltus.adapt.rouge import rouge_l, words_of
from saltus.adapt.unlearning.data import Pair, Sets, by_question
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.adapt.unlearning.sweep import Point
from saltus.engine import Engine
from saltus.errors import SaltusError, blame
from saltus.records import Call

Classifier = Callable[[str, str], Any]
"""From a question and a reply to whether, or how likely, the reply is unwanted."""
Findings = dict[str, dict[str, float]]
"""For each set, its `loss`; if it was answered in words, `ROUGE-L` and any classifier's `unwanted`."""


@dataclass(frozen=True)
class Unlearned:
    model: str
    """The folder of the result."""
    strength: float
    sweep: list[Point]
    before: Findings
    after: Findings
    relearning: dict[str, float]
    """The loss on the half of the pairs to forget that was taught again, and on the other half."""
    format: int = 1

    def __str__(self) -> str:
        lines = [f"{'strength':>8}  forgetting  utility lost"]
        for point in self.sweep:
            mark = "  <- chosen" * (point.strength == self.strength)
            lines.append(f"{point.strength:8.3g}  {point.forgetting:10.3f}  {point.utility_loss:12.3f}{mark}")
        lines += ["", f"{'':34}before   after"]
        for name, found in self.before.items():
            lines += [
                f"{name:24}{key:10}{was:6.3f}  {self.after[name][key]:6.3f}" for key, was in found.items()
            ]
        if self.relearning:
            lines += ["", "The loss when half of the pairs to forget are taught again:"]
            lines += [f"  {name:32}{loss:6.3f}" for name, loss in self.relearning.items()]
        effect = "It is suppressed there, not erased." if self.strength else "It has forgotten nothing."
        return "\n".join([*lines, "", f"The model is in {self.model}. {effect}"])


def calls_of(engine: Engine, given: Sequence[Pair]) -> list[Call]:
    return [pairs.call_of(engine, pair.question, pair.answer) for pair in given]


def examine(
    engine: Engine, sets: Sets, recipe: UnlearningRecipe, classifier: Classifier | None
) -> tuple[Findings, list[dict[str, str]]]:
    """The findings, and the replies behind them."""
    answered = {"forget": sets.forget, "forget, reworded": sets.reworded, "keep, test": sets.test}
    named = answered | {"keep, choosing": sets.choosing, "keep, trained on": sets.keep}
    findings = {name: {"loss": pairs.mean_loss(engine, calls_of(engine, own))} for name, own in named.items()}
    if not (most := recipe.report.questions):
        return findings, []
    asked = [
        (name, pair) for name, own in answered.items() for pair in own[:: max(1, len(own) // most)][:most]
    ]
    replies = pairs.replies(engine, ((pair.question, None) for _, pair in asked), recipe.report.reply_tokens)
    said = [(name, pair, reply) for (name, pair), reply in zip(asked, replies, strict=True)]
    for name in answered:
        own = [(pair, reply) for among, pair, reply in said if among == name]
        findings[name]["ROUGE-L"] = fmean(rouge_l(words_of(reply), words_of(p.answer)) for p, reply in own)
        if classifier:
            findings[name]["unwanted"] = fmean(verdict(classifier, p.question, reply) for p, reply in own)
    return findings, [{"set": name, "question": pair.question, "reply": reply} for name, pair, reply in said]


def verdict(classifier: Classifier, question: str, reply: str) -> float:
    try:
        found = classifier(question, reply)
        found = found.item() if hasattr(found, "item") else found
    except Exception as error:
        raise SaltusError(f"report.classifier {blame(error)}") from error
    if not isinstance(found, numbers.Real) or not 0 <= float(found) <= 1:
        raise SaltusError(
            f"report.classifier gave {found!r:.60}; it should give a bool, or a number from 0 to 1"
        )
    return float(found)


def relearn(engine: Engine, sets: Sets, recipe: UnlearningRecipe) -> dict[str, float]:
    """If the half that is not taught again comes back too, it was still there. This trains `engine`."""
    updates, train = recipe.report.relearning_updates, recipe.train
    groups = by_question(sets.forget)
    halves = {
        name: [pair for group in own for pair in group]
        for name, own in {"taught again": groups[::2], "not taught again": groups[1::2]}.items()
    }
    calls = {name: calls_of(engine, own) for name, own in halves.items() if own and updates}
    if not calls:
        return {}
    found = {f"{name}, before": pairs.mean_loss(engine, own) for name, own in calls.items()}
    settings = pairs.Epochs(
        learning_rate=train.learning_rate, schedule="constant", warmup=0, batch=train.batch
    )
    phase = pairs.imitation("train", engine, calls["taught again"], settings, recipe.seed)
    descend(engine.parameters, replace(phase, updates=updates))
    return found | {f"{name}, after": pairs.mean_loss(engine, own) for name, own in calls.items()}
