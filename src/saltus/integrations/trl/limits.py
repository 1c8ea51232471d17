"""Checks that refuse the settings and episodes which TRL's trainer cannot handle."""

from collections.abc import Mapping, Sequence
from typing import Any

from saltus.errors import SaltusError
from saltus.integrations.rows import Row
from saltus.records import Episode
from saltus.rollout import RolloutSettings

MAX_UNTRAINED = 0.25
"""The greatest fraction of a batch's replies that may be left out of training."""

_ONE_ROW = "TRL trains on one row an episode"
_SAMPLER = "episodes are sampled from the model itself, shaped by temperature alone"
_ESTIMATOR = "the estimator computes the advantages, and has settings of its own"
_SHARDED = "processes play different numbers of turns, and would wait for each other's weights"

# For each setting of GRPOConfig: the values that do no harm, and why others would.
_FIXED: dict[str, tuple[tuple[object, ...], str]] = {
    "use_vllm": ((False,), _SAMPLER),
    "use_transformers_continuous_batching": ((False,), _SAMPLER),
    "top_p": ((1.0,), _SAMPLER),
    "top_k": ((0, None), _SAMPLER),
    "min_p": ((None, 0), _SAMPLER),
    "repetition_penalty": ((1.0,), _SAMPLER),
    "generation_kwargs": ((None, {}), _SAMPLER),
    "scale_rewards": (("group",), _ESTIMATOR),
    "multi_objective_aggregation": (("sum_then_normalize",), _ESTIMATOR),
    "reward_weights": ((None,), _ESTIMATOR),
    "fsdp": ((None, False, "", []), _SHARDED),
    "remove_unused_columns": ((False,), "the task is in a column of its own"),
}
_TRL_SETS = {"tasks": "generation_batch_size", "group_size": "num_generations"}
_TRL_SETS |= {"temperature": "temperature", "reply_tokens": "max_completion_length"}


def check_arguments(args: Any, rollout: RolloutSettings, options: Mapping[str, Any]) -> None:
    for name in ("reward_funcs", "reward_processing_classes", "rollout_func", "tools", "environment_factory"):
        if name in options:
            raise SaltusError(f"the environment runs the episode and gives its rewards; leave out {name}")
    for name, (harmless, reason) in _FIXED.items():
        if getattr(args, name) not in harmless:
            raise SaltusError(f"leave GRPOConfig.{name} at its default: {reason}")
    for key, trl_key in _TRL_SETS.items():
        if key in rollout.model_fields_set:
            raise SaltusError(f"rollout.{key} has no effect under TRL; set GRPOConfig.{trl_key} instead")
    if not args.max_completion_length or args.temperature <= 0:
        raise SaltusError("set GRPOConfig.max_completion_length and temperature to positive numbers")


def check_whole_model(accelerator: Any) -> None:
    """Refuse a sharded model. The launcher may shard it with no setting in `GRPOConfig`."""
    state = accelerator.state
    zero_stage = getattr(getattr(state, "deepspeed_plugin", None), "zero_stage", 0)
    if getattr(state, "fsdp_plugin", None) or zero_stage == 3:
        raise SaltusError(f"launch without FSDP or ZeRO stage 3: {_SHARDED}")


def untrained_fraction(rows_by_episode: Sequence[Sequence[Row]]) -> float:
    """The fraction of replies that are not in their episode's first row, which is all that TRL has room for.

    A template may tidy the odd reply, as by trimming it or escaping a role marker. That must not end a run.
    """
    for rows in rows_by_episode:
        if len(rows) > 1:
            before = rows[0].calls[-1].prompt
            if rows[1].prompt[: len(before)] != before:
                raise SaltusError(
                    f"{_ONE_ROW}, and here a prompt leaves out or changes part of the one before; use full "
                    "history and a chat template that keeps earlier turns, or use `saltus train` or verl"
                )
    replies = sum(len(row.calls) for rows in rows_by_episode for row in rows)
    untrained = sum(len(row.calls) for rows in rows_by_episode for row in rows[1:])
    if untrained > MAX_UNTRAINED * replies:
        raise SaltusError(
            f"{_ONE_ROW}, and {untrained} of {replies} replies follow one that the chat template or the "
            "agent rewrote; use a template that keeps replies as they were, or use `saltus train` or verl"
        )
    return untrained / max(1, replies)


def uses_choices(episodes: Sequence[Episode]) -> bool:
    """Whether the batch was sampled with constrained decoding. A mix of both kinds is refused."""
    kinds = {bool(call.choices) for episode in episodes for step in episode.steps for call in step.calls}
    if len(kinds) > 1:
        raise SaltusError(
            "TRL constrains either every token of a batch or none, and these episodes also have free "
            "replies or reasoning; pass agent=partial(chat, use_choices=False)"
        )
    return True in kinds
