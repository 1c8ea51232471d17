"""The models of a recipe that only speak: the one that acts with its weights frozen, and the writer."""

from pathlib import Path

from saltus.engine import Engine
from saltus.evolve.ledger import Ledger, MeteredModel
from saltus.evolve.writer import Writer
from saltus.extras import require
from saltus.recipe.schema import Recipe
from saltus.rollout.chat_models import ChatModel, RemoteChatModel
from saltus.rollout.local import LocalChatModel
from saltus.seeds import derive
from saltus.signals.judges import POLICY
from saltus.train.folder import REPLIES


def make_writer(recipe: Recipe, actor: ChatModel, ledger: Ledger) -> Writer:
    settings = recipe.writer

    def connect() -> ChatModel:
        if settings.base_url:
            speaker: ChatModel = RemoteChatModel(settings)
        elif settings.model == POLICY:
            speaker = actor
        else:
            speaker = LocalChatModel(Engine.load_frozen(settings.model, recipe.engine))
        return MeteredModel(speaker, ledger, "writer")

    return Writer(settings, connect, derive(recipe.seed, "writer"))


def check_writer(recipe: Recipe) -> None:
    recipe.writer.key()
    if not (recipe.writer.base_url or (recipe.writer.model == POLICY and recipe.endpoint.base_url)):
        require("evolve", "llguidance")


def ledger_in(folder: Path | None, recipe: Recipe) -> Ledger:
    return Ledger(folder / REPLIES if folder else None, recipe.budget)
