"""Refusing a recipe whose parts cannot work together, before any model loads."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from saltus.credit.steps import succeeded
from saltus.engine.loading import choose_device
from saltus.envs.log import CONTEXT, read_stored
from saltus.errors import SaltusError
from saltus.records import Episode
from saltus.rollout.teachers import TEACHERS
from saltus.train import slots
from saltus.train.settings import Recipe
from saltus.train.tasks import Tasks

JUDGED = {"value": "values", "lead": "archer"}
"""The signals that only a critic gives, and a critic that gives each."""
STORED = ("stored", "one_step")
BY_OUTCOME = ("successes", "mixed", "varied", "best_and_worst", "against_expert", "contrast")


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
    if pairs and recipe.source["name"] == "branching" and recipe.source["loss_on"] != "paths":
        raise SaltusError(
            'a pair would count a shared beginning for one side only; set source.loss_on = "paths"'
        )
    if pairs and estimator.name == "uniform" and objective.needs("advantage"):
        raise SaltusError(
            "uniform credit would reinforce the rejected side too; give clipped and imitation weight 0"
        )
    if "critic" in needs and estimator.needs_reward:
        raise SaltusError(f'the actions of {chosen} earn no reward; set credit.method = "critic_lead"')
    if check := getattr(critic, "check", None):
        check(recipe.critic)
    _check_source(recipe, needs, guides)
    for part in (slots.AGENT.load(recipe.agent)[0], slots.SOURCE.load(recipe.source)[0]):
        if check := getattr(part, "check", None):
            check(recipe)


def check_agent_trains(recipe: Recipe) -> None:
    if recipe.updates > recipe.warmup.updates and getattr(
        slots.AGENT.load(recipe.agent)[0], "changes_weights", False
    ):
        raise SaltusError(
            f"the agent {recipe.agent['name']} plays with weights of its own, so its episodes cannot train; "
            "set train.updates = 0, or train with chat and give --set agent.name to saltus eval"
        )


def _check_source(recipe: Recipe, needs: Sequence[str], guides: bool) -> None:
    chosen, name = recipe.select.get("name"), recipe.source["name"]
    source, is_log = slots.SOURCE.load(recipe.source)[0], recipe.env["name"] == "log"
    foreign = is_log or bool(recipe.source.get("file"))
    if is_log and (guides or not getattr(source, "reads_logs", False)):
        raise SaltusError('a log cannot be played; set source.name = "stored", or start from sft or dpo')
    if foreign and "environment" in needs:
        raise SaltusError(f'the selection {chosen} plays the environment; for a log, try "best_and_worst"')
    if {"replay", "expert"} & set(needs) and not getattr(source, "replayable", True):
        raise SaltusError(
            f"the selection {chosen} plays the games again, which the source {name} does not allow"
        )
    # Their episodes need more than a task and a seed to go the same way again.
    unrepeatable = getattr(source, "forks", False) or name in ("retries", "reward_conditioned")
    if unrepeatable and any(table.get("name") == "counterfactual" for table in recipe.signals.values()):
        raise SaltusError(
            f"the signal counterfactual plays steps again, which the source {name} does not allow"
        )
    lone = name == "stored" and recipe.source["player"] == "expert" and not foreign
    if "groups" in needs and (lone or recipe.rollout.group_size < 2):
        fix = 'set source.player = "policy"' if lone else "raise rollout.group_size"
        raise SaltusError(f"the selection {chosen} compares the episodes of a group, which has one; {fix}")
    if name in STORED and recipe.source.get("options") and not recipe.source.get("file"):
        raise SaltusError("source.options are for source.file; for the environment log, set env.options")
    if is_log and recipe.eval.attempts > 1:
        raise SaltusError(
            "a log is tested by the model's probabilities, which never vary; set eval.attempts = 1"
        )
    if is_log and recipe.warmup.updates and recipe.warmup.teacher == "random":
        raise SaltusError("a log has no choices for a random teacher; set warmup.updates = 0")
    if name == "refill" and chosen != "mixed":
        raise SaltusError('the source refill goes with select.name = "mixed", which drops the tied groups')
    episodes = recipe.rollout.tasks * recipe.rollout.group_size
    if recipe.train.minibatches > episodes and "critic" not in needs:
        raise SaltusError(
            f"train.minibatches = {recipe.train.minibatches}, but an update has only {episodes} episodes"
        )


def check_supplies(recipe: Recipe, tasks: Tasks) -> None:
    """What only the environment or the log can show."""
    if recipe.warmup.updates and recipe.warmup.teacher not in TEACHERS:
        _refuse_preferences(file := Path(recipe.warmup.teacher), read_stored(file, None))
    for own in recipe.staged().values():
        needs = getattr(slots.SELECT.load(own.select)[0], "needs", ()) if own.select else ()
        # A source that may start from copies finds out for itself whether it can.
        forks = getattr(slots.SOURCE.load(own.source)[0], "forks", False) and not own.source.get("copies")
        stored, chosen = own.source["name"] in STORED, own.select.get("name")
        if 0 < own.train.updates <= own.critic.get("head_start", 0):
            logging.getLogger("saltus").warning(
                "only the critic trains: critic.head_start covers train.updates"
            )
        table = own.source if stored and own.source.get("file") else own.env
        if stored and (table is own.source or own.env["name"] == "log"):
            episodes = read_stored(file := Path(table["file"]), table.get("options"))
            if table is own.source:
                tasks.refuse_held_out(episodes, "source.file")
            _check_log(own, needs, file, episodes)
        elif not tasks.has_expert and ("expert" in needs or (stored and own.source["player"] == "expert")):
            user = f"the selection {chosen}" if "expert" in needs else 'source.player = "expert"'
            raise SaltusError(
                f"{user} needs an environment with an expert() method; or give a log with --data"
            )
        elif tasks.side_effects and ("replay" in needs or forks):
            raise SaltusError(
                "this needs episodes to be replayed, and the environment says side_effects = True"
            )


def _check_log(recipe: Recipe, needs: Sequence[str], file: Path, episodes: Sequence[Episode]) -> None:
    chosen = recipe.select.get("name")
    if recipe.source["name"] == "one_step" or chosen == "successes":
        allowed = (True,) if recipe.source["name"] == "stored" else (True, None)
        if not any(succeeded(episode) in allowed for episode in episodes):
            raise SaltusError(
                f"no episode of {file} is known to have succeeded; to imitate them all, use sft"
            )
        return
    by_outcome = chosen in BY_OUTCOME or recipe.select.get("by") == "reward"
    known = (
        succeeded(episode) if chosen in ("mixed", "contrast") else episode.reward for episode in episodes
    )
    if (by_outcome or slots.make_estimator(recipe.credit).needs_reward) and all(
        outcome is None for outcome in known
    ):
        reader = chosen if by_outcome else recipe.credit["method"]
        raise SaltusError(
            f"{reader} needs rewards, and {file} has none; name a reward_field in the options, or use sft"
        )
    if {"groups", "expert"} & set(needs) and max(Counter(own.group_key for own in episodes).values()) < 2:
        raise SaltusError(
            f"{chosen} compares attempts at a task, and {file} has one of each; set the option task_field"
        )
    if not chosen and recipe.credit["method"] == "uniform":
        _refuse_preferences(file, episodes)


def _refuse_preferences(file: Path, episodes: Sequence[Episode]) -> None:
    if CONTEXT in episodes[0].metadata:
        raise SaltusError(
            f"this would imitate the rejected replies of {file} too; for the chosen alone, use rft"
        )


def check_together(recipe: Recipe) -> None:
    choose_device(recipe.engine.device)
    recipe.judge.check("judge")
    recipe.endpoint.check("endpoint")
    recipe.writer.check("writer")
    if recipe.model.quantize and not recipe.model.lora_rank:
        raise SaltusError(
            "model.quantize needs a pretrained model and a model.lora_rank: 4-bit weights cannot train"
        )
    if recipe.model.template and not Path(recipe.model.template).is_file():
        raise SaltusError(f"model.template: there is no file {recipe.model.template}")
    if (
        recipe.warmup.teacher not in TEACHERS
        and recipe.warmup.updates
        and not Path(recipe.warmup.teacher).exists()
    ):
        raise SaltusError(
            f"warmup.teacher is random, expert or a file of episodes; there is no {recipe.warmup.teacher}"
        )
    if recipe.warmup.teacher not in TEACHERS and not recipe.warmup.updates:
        raise SaltusError(
            "warmup.teacher names a file, and warmup.updates is 0; say how many updates imitate it"
        )
