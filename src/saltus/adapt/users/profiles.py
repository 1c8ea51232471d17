"""A few sentences about each user, written by a model from their history."""

from collections.abc import Sequence
from functools import cached_property
from random import Random

from saltus.adapt.users.recipe import UsersRecipe
from saltus.adapt.users.records import User
from saltus.aio import gather
from saltus.endpoint import Unavailable
from saltus.engine import Engine
from saltus.engine.settings import ModelSettings
from saltus.errors import SaltusError
from saltus.rollout.local import LocalSpeaker
from saltus.rollout.speakers import Ask, RemoteSpeaker, Speaker
from saltus.seeds import wide
from saltus.signals.judges import POLICY

ASK = "One person wrote these outputs.\n\n{}\n\nDescribe that person's interests and habits in two sentences."
MOST_WORDS, MOST_CHARACTERS = 200, 2400
"""Of an input or output. The second is for languages that are written without spaces."""


class Profiler:
    def __init__(self, recipe: UsersRecipe) -> None:
        self._recipe, self._settings = recipe, recipe.profile

    def fill(self, users: Sequence[User], items: int) -> list[User]:
        """Those with a history and no profile get one, from `items` of it."""
        wanting = [user for user in users if items and user.history and user.profile is None]
        written = {}
        if wanting:
            profiles = self._speaker.run(gather(self._write(user, items) for user in wanting))
            written = {user.id: profile for user, profile in zip(wanting, profiles, strict=True)}
        return [user.model_copy(update={"profile": written.get(user.id, user.profile)}) for user in users]

    async def _write(self, user: User, items: int) -> str:
        settings, seed = self._settings, wide(self._recipe.seed, "profile", user.id)
        shown = (
            f"Input: {_cut(item.input)}\n" * bool(item.input) + f"Output: {_cut(item.output)}"
            for item in Random(seed).sample(user.history, min(items, len(user.history)))
        )
        messages = [{"role": "user", "content": ASK.format("\n\n".join(shown))}]
        try:
            answer = await self._speaker.answer(
                Ask(messages, settings.reply_tokens, settings.temperature, seed)
            )
        except Unavailable as fault:
            raise SaltusError(
                f"cannot write the profile of {user.id!r}: {fault}; look at [profile]"
            ) from None
        return " ".join(answer.text.split())

    @cached_property
    def _speaker(self) -> Speaker:
        if self._settings.base_url:
            return RemoteSpeaker(self._settings)
        model = (
            self._recipe.model if self._settings.model == POLICY else ModelSettings(name=self._settings.model)
        )
        least = model.model_copy(update={"adapter": "lora", "lora_rank": 1, "top_layers": 1})
        # Deterministic, so that no user's profile depends on who came before.
        return LocalSpeaker(Engine.load(least, self._recipe.engine, deterministic=True))


def _cut(text: str) -> str:
    return " ".join(text.split()[:MOST_WORDS])[:MOST_CHARACTERS]
