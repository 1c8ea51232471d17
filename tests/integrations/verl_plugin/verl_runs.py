"""verl's own trainer and agent loop worker, wired together in one process."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import transfer_queue
import verl
from hydra import compose, initialize_config_dir
from tensordict import TensorDict
from trainer_cases import Doors, doors_tokenizer
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ, get_trainer_cls
from verl.utils.tracking import Tracking
from verl_stand_ins import Server

from saltus.engine.models.tiny import tiny_model
from saltus.integrations.verl import task_dataset
from saltus.logs.decoding import decode

SMALL = {
    "actor_rollout_ref.rollout.name": "vllm",
    "actor_rollout_ref.actor.ppo_mini_batch_size": 4,
    "data.train_batch_size": 4,
    "data.dataloader_num_workers": 0,
    "data.filter_overlong_prompts": False,
    "data.seed": 0,
    "trainer.logger": "[console]",
    "trainer.total_training_steps": 1,
    "trainer.val_before_train": False,
    "trainer.default_local_dir": "checkpoints",
}
DOORS = {
    "trainer.v1.trainer_mode": "saltus_sync",
    "algorithm.adv_estimator": "grpo",
    "data.train_files": "train.parquet",
    "data.val_files": "validation.parquet",
    "actor_rollout_ref.rollout.n": 4,
    "+saltus.env.name": "trainer_cases:Doors",
    "+saltus.agent.use_choices": False,
    "+saltus.credit.method": "trainer_cases:by_place",
}


def configure(settings):
    model = Path("model").resolve()
    given = SMALL | {"actor_rollout_ref.model.path": model, "+data.cache_dir": "cache"} | settings
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return compose("ppo_trainer", [f"{key}={value}" for key, value in given.items() if value is not None])


def write_doors():
    for split in ("train", "validation"):
        task_dataset(Doors, split).to_parquet(f"{split}.parquet")


@dataclass
class Update:
    """What the actor was handed."""

    keys: list
    tags: list
    rows: list

    @property
    def episodes(self):
        """Each episode's record, with its rows in order."""
        real = {
            k: row
            for k, t, row in zip(self.keys, self.tags, self.rows, strict=True)
            if not t.get("is_padding")
        }
        found = []
        for key, row in sorted(real.items()):
            if record := row["extra_fields"].get("saltus_episode"):
                name, last = key.rsplit("_", 1)
                rows = [real[f"{name}_{at}"] for at in range(int(last) + 1)]
                found.append((decode(json.loads(record), set()), rows))
        return found


class Run:
    def __init__(self, queue, settings):
        tokenizer = doors_tokenizer()
        tokenizer.save_pretrained("model")
        tiny_model(tokenizer, 16, 1, seed=0).save_pretrained("model")
        self.queue, self.config, self.updates, self.logged = queue, configure(settings), [], {}
        self.server = Server(tokenizer)
        self.worker = AgentLoopWorkerTQ.__ray_actor_class__(self.config, self.server)
        trainer = self.trainer = get_trainer_cls(self.config.trainer.v1.trainer_mode)(config=self.config)

        # The parts of `init` that need no GPU.
        trainer._init_tokenizer()
        trainer._init_dataloader()
        trainer._init_dump_executor()
        trainer.actor_rollout_wg = MagicMock(_dispatch_info={"actor": [0, 1]})
        trainer.checkpoint_manager, trainer.reward_loop_manager = MagicMock(), MagicMock()
        trainer.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: 2)
        trainer._compute_old_log_prob, trainer._update_actor = self._score, self._update
        trainer._load_checkpoint()

    def fit(self):
        with patch.object(Tracking, "log", lambda _, data, step: self.logged.update(data)):
            self.trainer.fit(self)
        return self

    def generate_sequences(self, prompts):
        async def play():
            await self.worker.generate_sequences(prompts)
            await asyncio.gather(*self.worker.background_tasks)

        asyncio.run(play())

    def _score(self, batch, metrics):
        """The actor agrees with the server, but for the first token of each row."""
        rows = [torch.full((tag["response_len"],), -0.5) for tag in batch.tags]
        for row in rows:
            row[0] = -5.0
        scores = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        fields = TensorDict({"old_log_probs": scores}, batch_size=len(rows))
        return transfer_queue.kv_batch_put(batch.keys, batch.partition_id, fields)

    def _update(self, batch, metrics):
        self.updates.append(Update(batch.keys, batch.tags, [self.queue.rows["train"][k] for k in batch.keys]))
        return batch
