"""TRL's `GRPOTrainer`, playing a Saltus environment and learning from any estimator."""

from saltus.extras import require

require("trl", "trl", "datasets")

from saltus.integrations.trl.trainer import SaltusGRPOTrainer, task_dataset  # noqa: E402

__all__ = ["SaltusGRPOTrainer", "task_dataset"]
