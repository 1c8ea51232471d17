"""TRL keeps its batching, loss, optimiser and checkpoints. The episodes and advantages come from Saltus."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

from saltus import credit, parts
from saltus.credit import Assignment, Credit, Estimator
from saltus.credit.estimators import with_advantages
from saltus.envs import Split
from saltus.errors import SaltusError
from saltus.integrations.crediting import Creditor
from saltus.integrations.datasets import Env, attempt_at, env_maker, task_rows
from saltus.integrations.playing import Player, template_of
from saltus.integrations.rows import Row, rows_of, token_advantages
from saltus.integrations.trl import limits
from saltus.integrations.trl.sampling import LocalModel
from saltus.records import Episode
from saltus.rollout import Attempt, RolloutSettings, chat
from saltus.rollout.arena import Agent
from saltus.rollout.cut_offs import with_cut_off_penalty
from saltus.rollout.episodes import check_any_works
from saltus.rollout.tally import tally
from saltus.seeds import derive


def task_dataset(env: Env, split: Split = "train", count: int | None = None) -> Dataset:
    """The tasks of a split, or the first `count` of them, as `train_dataset` or `eval_dataset`."""
    return Dataset.from_list(task_rows(env, split, count))


@dataclass(frozen=True, slots=True)
class _Sample:
    """An episode as TRL gets it."""

    row: Row
    advantages: list[float]
    reward: float | None


class SaltusGRPOTrainer(GRPOTrainer):
    """Plays `env` with `agent`, and trains each token on the advantage that `estimator` gives its step.

    Other keywords go to `GRPOTrainer`. `episodes` holds the latest batch, of all processes, with its credit.
    """

    def __init__(
        self,
        model: Any,
        env: Env,
        estimator: str | parts.Part | Estimator,
        args: GRPOConfig,
        *,
        agent: Agent = chat,
        rollout: RolloutSettings | None = None,
        train_dataset: Dataset | None = None,
        **options: Any,
    ) -> None:
        rollout = rollout or RolloutSettings()
        limits.check_arguments(args, rollout, options)
        from_trl = {"temperature": args.temperature, "reply_tokens": args.max_completion_length}
        self._player = Player(env_maker(env), agent, rollout.model_copy(update=from_trl))
        self._creditor = Creditor(
            estimator if isinstance(estimator, Estimator) else credit.estimator(estimator)
        )
        self.episodes: list[Episode] = []
        self._samples: list[_Sample] = []
        self._constrained = False

        def environment(**_: Any) -> list[float | None]:  # TRL logs a reward under its function's name.
            return [sample.reward for sample in self._samples]

        super().__init__(
            model,
            reward_funcs=environment,
            args=args,
            train_dataset=task_dataset(env) if train_dataset is None else train_dataset,
            rollout_func=lambda prompts, trainer: self._as_rollout(),
            **options,
        )
        limits.check_whole_model(self.accelerator)
        self._template = template_of(self.processing_class, self.eos_token_ids, self.chat_template_kwargs)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        # Credit comes first, so that TRL does not count the tokens of episodes that are left out.
        training, first = self.model.training, self.accelerator.process_index * len(inputs)
        local_episodes = self._play(self._attempts(inputs, first, training))
        episodes = gather_object(
            local_episodes
        )  # A group can span processes. Each process credits the whole batch.
        assignment = self._assign(episodes, training)
        self._constrained = limits.uses_choices(episodes)
        self._samples = self._to_samples(episodes, assignment.credits)[first : first + len(inputs)]

        batch = super()._generate_and_score_completions(inputs)
        advantages = torch.zeros(batch["completion_ids"].shape)
        for row, sample in zip(advantages, self._samples, strict=True):
            row[: len(sample.advantages)] = torch.tensor(sample.advantages)
        return batch | {"advantages": advantages.to(self.accelerator.device)}

    def _attempts(self, inputs: Sequence[dict[str, Any]], first: int, training: bool) -> list[Attempt]:
        """The rollouts to run, named by their global index so that the process count changes no episode."""
        size = self.num_generations if training else self.num_generations_eval
        # Several batches can be played for one optimiser step, and `_step` tells them apart.
        batch = self._step if training else "eval"
        attempts = []
        for i, row in enumerate(inputs, first):
            group = f"{batch}.{i // size}"
            attempts.append(attempt_at(row, derive(self.args.seed, group), group, i % size))
        return attempts

    def _play(self, attempts: Sequence[Attempt]) -> list[Episode]:
        model = self.accelerator.unwrap_model(self.model)
        context_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        context_length = context_length or self._player.settings.context_tokens
        if not context_length:
            raise SaltusError("the model does not state its context length; set rollout.context_tokens")
        was_training = model.training
        model.eval()  # No dropout, and a cache even under gradient checkpointing.
        try:
            with self.accelerator.autocast():
                local = LocalModel(model, self._template, context_length, self.state.global_step)
                return local.play(self._player, attempts)
        finally:
            model.train(was_training)

    def _assign(self, episodes: list[Episode], training: bool) -> Assignment:
        if all(episode.broken for episode in episodes):
            raise SaltusError(f"all {len(episodes)} episodes failed: {episodes[0].error}")
        if training and not self.state.global_step:
            check_any_works(episodes)
        if all(episode.ending == "context_length" and not episode.steps for episode in episodes):
            raise SaltusError(
                "no first prompt leaves room for a reply; lower GRPOConfig.max_completion_length, "
                "or raise rollout.context_tokens"
            )
        prepared = [
            self._creditor.prepare(episode, self._template) for episode in with_cut_off_penalty(episodes)
        ]
        progress = self.state.global_step / max(1, self.state.max_steps)
        assignment = self._creditor.assign(prepared, progress, remember=training)
        self.episodes = with_advantages(prepared, assignment.credits)
        self._report(tally(episodes).metrics() | assignment.metrics)
        return assignment

    def _report(self, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            if value is not None:
                self._metrics["train" if self.model.training else "eval"][f"saltus/{name}"].append(value)

    def _to_samples(self, episodes: list[Episode], credits: list[Credit | None]) -> list[_Sample]:
        rows = [rows_of(episode) for episode in episodes]
        untrained = limits.untrained_fraction(rows)
        self._report({"untrained_replies": untrained})
        if untrained:
            self._creditor.warn_once(
                "the chat template rewrote a reply, so TRL does not train on the rest of its episode; "
                "saltus/untrained_replies gives the share"
            )
        return [self._sample(*item) for item in zip(episodes, credits, rows, strict=True)]

    def _sample(self, episode: Episode, episode_credit: Credit | None, rows: list[Row]) -> _Sample:
        if episode_credit and rows:
            [advantages] = token_advantages(episode, episode_credit, rows[:1])
            return _Sample(rows[0], advantages, episode.reward)
        # TRL needs a row for every episode. This one has no loss, and no part in any denominator of tokens.
        end = self._template.end_token
        return _Sample(
            Row((end,), [end], [0], [0.0], [(end,)]), [0.0], episode.reward if episode_credit else None
        )

    def _as_rollout(self) -> dict[str, Any]:
        rows = [sample.row for sample in self._samples]
        return {
            "prompt_ids": [list(row.prompt) for row in rows],
            "completion_ids": [row.response for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "env_mask": [row.mask for row in rows],
        }

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        """Choices become TRL's `sampling_mask`, so that its loss scores the distribution that was sampled."""
        output = list(super()._generate(prompts))
        if self._constrained:
            output[5] = [[list(tokens) for tokens in sample.row.allowed] for sample in self._samples]
        return tuple(output)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # TRL trims a micro-batch's padding from everything but the advantages.
        trimmed = inputs["advantages"][:, : inputs["completion_ids"].shape[1]]
        return super().compute_loss(model, inputs | {"advantages": trimmed}, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # First, so that no checkpoint that can be resumed lacks it.
            self._creditor.save(Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}"))
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self._creditor.restore(Path(checkpoint))
