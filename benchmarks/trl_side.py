"""One timed update of TRL's GRPOTrainer, on the very episodes that Saltus played.

Each turn is one batched `generate`, as in TRL's own tool loop. It is steered to the recorded tokens, so
both trainers do the same work and must reach the same gradient. TRL is spared the environments, the chat
template and tokenising.
"""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import LEARNING_RATE, MODEL, NO_CLIPPING, advantage, peak_megabytes

from saltus import Call, Episode, logs

os.environ["CI"] = "1"  # Or TRL reports each trainer that is built to its makers.


@dataclass
class Row:
    """Consecutive calls of an episode, as long as each prompt extends the last."""

    prompt: list[int]
    completion: list[int]
    mask: list[int]
    allowed: list[list[int]]
    advantage: float


def rows_of(episodes: Sequence[Episode]) -> list[Row]:
    rows: list[Row] = []
    for number, episode in enumerate(episodes):
        seen: list[int] = []
        for call in (call for step in episode.steps for call in step.calls):
            if not seen or list(call.prompt[: len(seen)]) != seen:
                seen = list(call.prompt)
                rows.append(Row(seen, [], [], [], advantage(number)))
            row, between = rows[-1], call.prompt[len(seen) :]
            row.completion += between + call.reply
            row.mask += [0] * len(between) + [int(origin == "s") for origin in call.origins]
            row.allowed += [[token] for token in between] + [
                allowed_at(call, i) for i in range(len(call.reply))
            ]
            seen = list(call.prompt + call.reply)
    return rows


def allowed_at(call: Call, i: int) -> list[int]:
    return sorted({choice[i] for choice in call.choices or () if choice[:i] == call.reply[:i]})


class Trainer(GRPOTrainer):
    def __init__(
        self, model: Any, episodes: Sequence[Episode], micro_batch: int, folder: Path, sample: bool
    ) -> None:
        self.episodes, self.rows, self.sample = episodes, rows_of(episodes), sample
        self.first_call = episodes[0].steps[0].calls[0]
        # TRL wants whole micro-batches and groups. The rows that fill them are two tokens long.
        while len(self.rows) % micro_batch or len(self.rows) % 2:
            self.rows.append(Row([1], [2], [0], [[2]], 0.0))
        self.tokens = {"sampling_tokens": 0, "training_tokens": 0}
        settings = GRPOConfig(
            output_dir=str(folder / "trl"),
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(self.rows) // micro_batch,
            num_generations=2,
            max_steps=1,
            temperature=self.first_call.temperature,
            learning_rate=LEARNING_RATE,
            max_grad_norm=NO_CLIPPING,
            loss_type="dapo",
            disable_dropout=True,
            pad_to_multiple_of=None,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        super().__init__(
            model,
            reward_funcs=lambda completions, **_: [0.0] * len(completions),
            args=settings,
            train_dataset=Dataset.from_dict({"prompt": [""] * (len(self.rows) // 2)}),
            processing_class=AutoTokenizer.from_pretrained(MODEL),
            rollout_func=lambda prompts, trainer: trainer.roll_out(),
            callbacks=[Clock(self)],
        )

    def roll_out(self) -> dict[str, Any]:
        self.start = time.perf_counter()
        for turn in range(max(len(episode.steps) for episode in self.episodes) if self.sample else 0):
            self.generate(
                [episode.steps[turn].calls[0] for episode in self.episodes if turn < len(episode.steps)]
            )
        self.sampled = time.perf_counter()
        return {
            "prompt_ids": [row.prompt for row in self.rows],
            "completion_ids": [row.completion for row in self.rows],
            "env_mask": [row.mask for row in self.rows],
            "logprobs": None,
        }

    def generate(self, calls: Sequence[Call]) -> None:
        prompts = {"input_ids": [list(call.prompt) for call in calls]}
        inputs = self.processing_class.pad(prompts, padding_side="left", return_tensors="pt")
        width, longest = inputs["input_ids"].shape[1], max(len(call.reply) for call in calls)

        def steer(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            wanted = [call.reply[min(ids.shape[1] - width, len(call.reply) - 1)] for call in calls]
            return scores.index_put_((torch.arange(len(calls)), torch.tensor(wanted)), torch.tensor(1e6))

        with torch.no_grad():
            output = self.model.generate(
                **inputs,
                do_sample=True,
                top_k=0,
                max_new_tokens=longest,
                logits_processor=[steer],
                use_cache=True,
            )
        assert all(
            tuple(row[width:][: len(c.reply)]) == c.reply
            for row, c in zip(output.tolist(), calls, strict=True)
        )
        self.tokens["sampling_tokens"] += output[:, :-1].numel()

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        """Choices reach TRL's loss the way that vLLM's top-k does: as the support of each token."""
        output = list(super()._generate(prompts))
        if self.first_call.choices:
            output[5] = [row.allowed for row in self.rows]
        return tuple(output)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": torch.tensor([row.advantage for row in self.rows])}

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        # TRL trims the padding of a micro-batch's completions. Trimming its prompts' too is faster still.
        first = int(inputs["prompt_mask"].any(0).int().argmax())
        inputs = inputs | {key: inputs[key][:, first:] for key in ("prompt_ids", "prompt_mask")}
        self.tokens["training_tokens"] += inputs["prompt_ids"].numel() + inputs["completion_ids"].numel()
        return super()._compute_loss(model, inputs)


class Clock(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_pre_optimizer_step(self, *args: Any, model: Any, **kwargs: Any) -> None:
        self.trainer.gradient = {name: w.grad for name, w in model.named_parameters() if w.requires_grad}

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.end = time.perf_counter()


def update(folder: Path, episodes: Sequence[Episode], micro_batch: int, sample: bool) -> Trainer:
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trainer = Trainer(
        PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True),
        episodes,
        micro_batch,
        folder,
        sample,
    )
    if sample:  # As on Saltus's side, what a process does only once is not timed.
        trainer.generate([trainer.first_call] * 2)
        ids = torch.tensor([trainer.rows[0].prompt + trainer.rows[0].completion] * micro_batch)
        trainer.model(input_ids=ids, logits_to_keep=1, use_cache=False).logits.sum().backward()
        trainer.model.zero_grad()
        trainer.tokens["sampling_tokens"] = 0
    trainer.train()
    return trainer


def best_micro_batch(folder: Path, episodes: Sequence[Episode]) -> int:
    """Time each size on a sample of the rows, and allow for the padding that it causes in the whole batch."""
    short = max(len(row.prompt + row.completion) for row in rows_of(episodes)) < 100
    sizes = (32, 16, 8, 4) if short else (8, 4, 2, 1)
    # Whole episodes give a ragged number of short rows, and the filling would count against large sizes.
    sample = [replace(e, steps=(step,)) for e in episodes for step in e.steps] if short else episodes
    update(folder, episodes[:1], sizes[-1], sample=False)  # The first is slow, whatever its size.
    seconds = {}
    for size in sizes:
        trainer = update(folder, sample[: sizes[0]], size, sample=False)
        seconds[size] = (
            (trainer.end - trainer.sampled) / trainer.tokens["training_tokens"] * padding(episodes, size)
        )
    return min(seconds, key=seconds.__getitem__)


def padding(episodes: Sequence[Episode], size: int) -> int:
    """The tokens, padding included, of the whole batch at this micro-batch size."""
    rows = sorted(rows_of(episodes), key=lambda row: len(row.completion))
    batches = [rows[first : first + size] for first in range(0, len(rows), size)]
    return sum(
        size * (max(len(r.prompt) for r in batch) + max(len(r.completion) for r in batch))
        for batch in batches
    )


def main(folder: Path, micro_batch: int | None) -> None:
    episodes = logs.read(folder / "episodes.jsonl")
    if micro_batch is None:
        print(json.dumps(best_micro_batch(folder, episodes)))
        return
    trainer = update(folder, episodes, micro_batch, sample=True)
    megabytes, ours = peak_megabytes(), load_file(folder / "gradient.safetensors")
    actual, expected = (
        torch.cat([source[name].flatten() for name in ours]) for source in (ours, trainer.gradient)
    )
    result = {
        "sampling": trainer.sampled - trainer.start,
        "training": trainer.end - trainer.sampled,
        "megabytes": megabytes,
        "gradient_error": float((actual - expected).norm() / expected.norm()),
        "micro_batch": micro_batch,
    }
    print(json.dumps(result | trainer.tokens))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else None)
