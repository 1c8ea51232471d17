"""Training without an environment: per-user adapters, unlearning and sparse retrievers."""

from saltus.adapt.retriever.training import train_retriever
from saltus.adapt.unlearning.run import unlearn
from saltus.adapt.users.evaluation import evaluate_users
from saltus.adapt.users.store import UserStore
from saltus.adapt.users.training import add_history, personalize

__all__ = ["UserStore", "add_history", "evaluate_users", "personalize", "train_retriever", "unlearn"]
