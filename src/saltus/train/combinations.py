"""Refusing a stage whose parts cannot work together, before any model loads."""

from saltus.errors import SaltusError
from saltus.train import slots
from saltus.train.settings import Recipe

JUDGED = {"value": "values", "lead": "archer"}
"""The signals that only a critic gives, and a critic that gives each."""


def check_stage(recipe: Recipe) -> None:
    objective, estimator = slots.make_objective(recipe.objective), slots.make_estimator(recipe.credit)
    select = slots.SELECT.load(recipe.select)[0] if recipe.select else None
    critic = slots.CRITIC.load(recipe.critic)[0] if recipe.critic else None
    chosen, needs = recipe.select.get("name"), getattr(select, "needs", ())

    wanted = {
        *estimator.signals,
        *objective.signals,
        *recipe.signals,
        *(["lead"] if "critic" in needs else []),
    }
    given = getattr(critic, "signal", None)
    for signal in (wanted & JUDGED.keys()) - {given}:
        reader = estimator.name if signal in estimator.signals else chosen or "the objective"
        raise SaltusError(
            f'{reader} needs a critic that gives a {signal}, as critic.name = "{JUDGED[signal]}"'
        )
    if given and given not in wanted:
        reader = "gae" if given == "value" else "critic_lead"
        raise SaltusError(f'nothing reads the critic; leave out [critic], or set credit.method = "{reader}"')
    if guides := bool(critic) and not given:
        if objective.terms:
            raise SaltusError("a critic that guides sampling needs a frozen policy; give every term weight 0")
    elif not objective.terms:
        raise SaltusError("every term of the objective has weight 0, so there is nothing to train")

    if (pairs := getattr(select, "gives", None) == "pairs") != objective.needs("pairs"):
        raise SaltusError(
            f"the selection {chosen} makes pairs, and no term takes them; add one, as [objective.preference]"
            if pairs
            else 'a loss over pairs needs pairs; make them, as by select.name = "best_and_worst"'
        )
    source, is_log = slots.SOURCE.load(recipe.source)[0], recipe.env["name"] == "log"
    foreign = is_log or bool(recipe.source.get("file"))
    if is_log and (guides or not getattr(source, "reads_logs", False)):
        raise SaltusError('a log cannot be played; set source.name = "stored", or start from sft or dpo')
    if foreign and "environment" in needs:
        raise SaltusError(f'the selection {chosen} plays the environment; for a log, try "best_and_worst"')
    if is_log and recipe.warmup.updates and recipe.warmup.teacher == "random":
        raise SaltusError("a log has no choices for a random teacher; set warmup.updates = 0")
    if recipe.source["name"] == "refill" and chosen != "mixed":
        raise SaltusError('the source refill goes with select.name = "mixed", which drops the tied groups')
    if recipe.train.minibatches > (episodes := recipe.rollout.tasks * recipe.rollout.group_size):
        raise SaltusError(
            f"train.minibatches = {recipe.train.minibatches}, but an update has only {episodes} episodes"
        )
