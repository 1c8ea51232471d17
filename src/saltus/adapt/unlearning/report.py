"""Measuring what a model still knows: by its loss, by its replies, and by how quickly it relearns."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from saltus.adapt import pairs
from saltus.adapt.fitting import run_phase
from saltus.adapt.rouge import rouge_l, words_of
from saltus.adapt.unlearning.data import Sets, by_question
from saltus.adapt.unlearning.losses import tokenize
from saltus.adapt.unlearning.recipe import UnlearningRecipe
from saltus.adapt.unlearning.sweep import Point
from saltus.engine import Engine
from saltus.errors import SaltusError, blame

Classifier = Callable[[str, str], Any]
"""A function from a question and a reply to whether, or how likely, the reply is unwanted."""
Metrics = dict[str, dict[str, float]]
"""Each set's `loss`, and if replies were generated, `ROUGE-L` and any classifier's `unwanted`."""


@dataclass(frozen=True)
class Unlearned:
    """The report of an unlearning run. Printing it gives a table."""

    model: str
    """The folder of the result."""
    strength: float
    sweep: list[Point]
    before: Metrics
    after: Metrics
    relearning: dict[str, float]
    """The loss on the half of the forget set that was trained on again, and on the other half."""
    format: int = 1

    def __str__(self) -> str:
        lines = [f"{'strength':>8}  forgetting  utility lost"]
        for point in self.sweep:
            mark = "  <- chosen" * (point.strength == self.strength)
            lines.append(f"{point.strength:8.3g}  {point.forgetting:10.3f}  {point.utility_loss:12.3f}{mark}")
        lines += ["", f"{'':34}before   after"]
        for name, metrics in self.before.items():
            lines += [
                f"{name:24}{key:10}{value:6.3f}  {self.after[name][key]:6.3f}"
                for key, value in metrics.items()
            ]
        if self.relearning:
            lines += ["", "The loss when half of the pairs to forget are taught again:"]
            lines += [f"  {name:32}{loss:6.3f}" for name, loss in self.relearning.items()]
        effect = "It is suppressed there, not erased." if self.strength else "It has forgotten nothing."
        return "\n".join([*lines, "", f"The model is in {self.model}. {effect}"])


def evaluate_sets(
    engine: Engine, sets: Sets, recipe: UnlearningRecipe, classifier: Classifier | None
) -> tuple[Metrics, list[dict[str, str]]]:
    """The metrics of each set, and the generated replies behind them."""
    generated_for = {"forget": sets.forget, "forget, reworded": sets.reworded, "keep, test": sets.test}
    all_sets = generated_for | {"keep, choosing": sets.choosing, "keep, trained on": sets.keep}
    metrics = {
        name: {"loss": pairs.mean_loss(engine, tokenize(engine, dataset))}
        for name, dataset in all_sets.items()
    }
    count = recipe.report.questions
    if not count:
        return metrics, []
    questions = [
        (name, pair)
        for name, dataset in generated_for.items()
        for pair in dataset[:: max(1, len(dataset) // count)][:count]
    ]
    replies = pairs.replies(
        engine, ((pair.question, None) for _, pair in questions), recipe.report.reply_tokens
    )
    results = [(name, pair, reply) for (name, pair), reply in zip(questions, replies, strict=True)]
    for name in generated_for:
        answers = [(pair, reply) for set_name, pair, reply in results if set_name == name]
        metrics[name]["ROUGE-L"] = fmean(rouge_l(words_of(reply), words_of(p.answer)) for p, reply in answers)
        if classifier:
            metrics[name]["unwanted"] = fmean(classify(classifier, p.question, reply) for p, reply in answers)
    return metrics, [
        {"set": name, "question": pair.question, "reply": reply} for name, pair, reply in results
    ]


def classify(classifier: Classifier, question: str, reply: str) -> float:
    try:
        verdict = classifier(question, reply)
        verdict = verdict.item() if hasattr(verdict, "item") else verdict
    except Exception as error:
        raise SaltusError(f"report.classifier {blame(error)}") from error
    if not isinstance(verdict, numbers.Real) or not 0 <= float(verdict) <= 1:
        raise SaltusError(
            f"report.classifier gave {verdict!r:.60}; it should give a bool, or a number from 0 to 1"
        )
    return float(verdict)


def relearn(engine: Engine, sets: Sets, recipe: UnlearningRecipe) -> dict[str, float]:
    """Fine-tune `engine` on half of the forget set. If the other half comes back too, it was never erased."""
    updates, train = recipe.report.relearning_updates, recipe.train
    groups = by_question(sets.forget)
    halves = {
        "taught again": [pair for group in groups[::2] for pair in group],
        "not taught again": [pair for group in groups[1::2] for pair in group],
    }
    calls = {name: tokenize(engine, half) for name, half in halves.items() if half and updates}
    if not calls:
        return {}
    before = {f"{name}, before": pairs.mean_loss(engine, half) for name, half in calls.items()}
    settings = pairs.FineTuningSettings(
        learning_rate=train.learning_rate, schedule="constant", warmup=0, batch=train.batch
    )
    phase = pairs.imitation("train", engine, calls["taught again"], settings, recipe.seed)
    run_phase(engine.parameters, replace(phase, updates=updates))
    return before | {f"{name}, after": pairs.mean_loss(engine, half) for name, half in calls.items()}
