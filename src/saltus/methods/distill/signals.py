"""The signal `teacher`: another model's log-probability of each token that the student sampled."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from saltus.declarations import declare
from saltus.endpoint import EndpointSettings
from saltus.engine.models.starting import tokenizer_named
from saltus.engine.models.tiny import tiny_shape
from saltus.errors import SaltusError
from saltus.methods.distill.local import LocalTeacher, check_tokenizer, weights_of
from saltus.methods.distill.remote import NEEDS_TEMPERATURE_1, RemoteTeacher
from saltus.recipe.schema import Recipe
from saltus.records import DEMONSTRATED, FORCED, Call, Episode
from saltus.rollout.played import calls_of
from saltus.signals import Means
from saltus.signals.rescoring import ByToken

TABLE = "signals.teacher"


def _endpoint_of(recipe: Recipe) -> EndpointSettings:
    if "teacher" not in recipe.signals:
        raise SaltusError(f"a stage has one teacher, whose table is [{TABLE}]")
    settings = recipe.signals["teacher"].settings
    given = {key: settings[key] for key in EndpointSettings.model_fields if settings[key] is not None}
    return EndpointSettings(**given)


def _check_training(recipe: Recipe) -> None:
    """Nothing here is asked of a recipe that is only evaluated, served or exported."""
    teacher = _endpoint_of(recipe)
    if not teacher.model:
        raise SaltusError(f"name the teacher, with --set {TABLE}.model=... (a model, an adapter or a run)")
    if not (
        "teacher" in recipe.credit.estimator.signals or any(TABLE in part.needs for part in recipe.parts)
    ):
        raise SaltusError(
            "nothing reads the teacher's scores; set method = distill, or objective.reverse_kl.weight = 1 to "
            "mix them with the reward"
        )
    try:
        if teacher.base_url:
            teacher.key()
            if recipe.rollout.temperature != 1:
                raise SaltusError(NEEDS_TEMPERATURE_1)
        elif not tiny_shape(teacher.model):
            tokenizer = tokenizer_named(weights_of(teacher.model))
            if not tiny_shape(recipe.model.name):  # A tiny student has no words until it meets its tasks.
                check_tokenizer(teacher.model, tokenizer, tokenizer_named(recipe.model.name))
    except SaltusError as error:
        raise SaltusError(f"{TABLE}: {error}") from error


def _local_model(settings: Mapping[str, Any]) -> list[str]:
    return [] if settings["base_url"] else [weights_of(settings["model"])]


@declare(
    needs=["environment"],
    check=lambda recipe: _endpoint_of(recipe).check(TABLE),
    check_training=_check_training,
    loads=_local_model,
)
class Teacher:
    """Each sampled token gets its log-probability under a teacher. Other tokens get NaN.

    `model` is a model, an adapter or a run. With `base_url`, it is the name of a model on that `server`, and
    the other keys are those of any endpoint.
    """

    def __init__(
        self,
        means: Means,
        model: str = "",
        base_url: str | None = None,
        server: Literal["vllm", "sglang"] = "vllm",
        key_variable: str | None = None,
        concurrency: PositiveInt = 8,
        timeout: PositiveFloat = 120.0,
        retries: NonNegativeInt = 5,
        options: dict[str, Any] | None = None,
    ) -> None:
        self._teacher: LocalTeacher | RemoteTeacher
        if base_url:
            settings = EndpointSettings(
                model=model,
                base_url=base_url,
                key_variable=key_variable,
                concurrency=concurrency,
                timeout=timeout,
                retries=retries,
                options=options or {},
            )
            self._teacher = RemoteTeacher(settings, server, means.arena.engine.template)
        else:
            self._teacher = LocalTeacher(model, means.arena.engine)

    def __call__(self, episodes: list[Episode], means: Means) -> ByToken:
        if means.memory.setdefault("teacher_digest", self._teacher.digest) != self._teacher.digest:
            raise SaltusError(
                "the teacher's weights have changed since this run began; put them back as they were, or "
                "start a new run with another --out"
            )
        scores = self._score(calls_of(*episodes), means)

        def padded(call: Call) -> list[float]:
            values = scores.get(_only_sampled(call), {})
            return [values.get(t, math.nan) for t in range(len(call.reply))]

        return [[[x for call in step.calls for x in padded(call)] for step in e.steps] for e in episodes]

    def _score(self, played: list[Call], means: Means) -> dict[Call, dict[int, float]]:
        """Score each distinct call once. Those that the teacher cannot score are counted, and left out."""
        sampled = [call for call in map(_only_sampled, played) if call.scored]
        if not sampled and any(call.scored for call in played):
            raise SaltusError("these episodes are demonstrations, and the student must play its own")
        calls = list(dict.fromkeys(sampled))
        if any(min(call.prompt) < 0 for call in calls):
            raise SaltusError("the prompts have images, and a teacher is given only text")
        results = dict(zip(calls, self._teacher.score(calls), strict=True))
        reasons = [reason for call in sampled if isinstance(reason := results[call], str)]
        if reasons:
            if len(reasons) == len(sampled):
                raise SaltusError(f"the teacher scored none of {len(sampled)} replies; {reasons[0]}")
            why = "replies that were too long for the teacher, or that it failed to score"
            means.dropped.note("teacher_replies", len(reasons), why)
        return {
            call: dict(zip(call.scored, logprobs, strict=True))
            for call, logprobs in results.items()
            if not isinstance(logprobs, str)
        }


def _only_sampled(call: Call) -> Call:
    """Keep what a score depends on, and mask demonstrated tokens, which say nothing of the student's KL."""
    origins = call.origins.replace(DEMONSTRATED, FORCED)
    return replace(call, origins=origins, logprobs=(), signals={})
