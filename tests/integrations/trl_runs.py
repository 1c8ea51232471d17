"""Small trainers for the tests. Run as a script, it is one of two processes that train together."""

import os
import sys
from pathlib import Path

import torch
from trainer_cases import Doors, doors_tokenizer
from trl import GRPOConfig

from saltus.engine.models.tiny import tiny_model
from saltus.integrations.trl import SaltusGRPOTrainer
from saltus.rollout import chat

SMALL = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 8,
    "num_generations": 4,
    "max_completion_length": 4,
    "max_steps": 1,
    "learning_rate": 3e-3,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
# With this seed, the group that two processes share has unequal rewards.
TOGETHER = {"optim": "sgd", "learning_rate": 0.3, "seed": 3}


def arguments(folder, **changes):
    return GRPOConfig(str(folder), **SMALL | changes)


def make_trainer(folder, env, method, options=None, agent=chat, **changes):
    options = {"processing_class": doors_tokenizer()} | (options or {})
    model = tiny_model(options["processing_class"], 32, 1, seed=0)
    return SaltusGRPOTrainer(model, env, method, arguments(folder, **changes), agent=agent, **options)


def weights_of(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])


if __name__ == "__main__":
    out, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", (out / "meeting").as_uri(), world_size=2, rank=rank)
    trainer = make_trainer(out, Doors, "gigpo", **TOGETHER, gradient_accumulation_steps=3)
    assert trainer.accelerator.num_processes == 2
    trainer.train()
    if rank == 0:
        torch.save(weights_of(trainer), out / "weights.pt")
    torch.distributed.destroy_process_group()
