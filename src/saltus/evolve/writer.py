"""The model that reads episodes and writes critiques and proposals."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property

from pydantic import NonNegativeFloat, PositiveInt

from saltus.aio import gather
from saltus.endpoint import Refused, Unavailable
from saltus.errors import SaltusError
from saltus.evolve.ledger import OutOfBudget
from saltus.rollout.forms import Form, read_form, schema_of
from saltus.rollout.speakers import Ask, Speaker
from saltus.seeds import wide
from saltus.signals.judges import JudgeSettings

log = logging.getLogger("saltus")


class WriterSettings(JudgeSettings):
    """The `[writer]` table. Its model `policy` is the one that acts."""

    temperature: NonNegativeFloat = 0.8
    text_chars: PositiveInt = 1500
    """For each text that it writes."""
    excerpt_chars: PositiveInt = 4000
    """For each episode that it reads."""


class Writer:
    """`connect` is called when the first reply is needed, since it may load a model."""

    def __init__(self, settings: WriterSettings, connect: Callable[[], Speaker], seed: int) -> None:
        self.settings, self._connect, self._seed = settings, connect, seed
        self.invalid = 0
        """How many replies did not fit their form."""
        self._spent = False

    @cached_property
    def _speaker(self) -> Speaker:
        return self._connect()

    def write(self, prompts: Sequence[str], form: type[Form], occasion: object) -> list[Form | None]:
        """A form for each prompt, or `None` for an invalid reply. A new `occasion` draws new replies."""
        settings, schema = self.settings, schema_of(form, self.settings.text_chars)

        async def one(number: int, prompt: str) -> Form | str:
            messages, seed = [{"role": "user", "content": prompt}], wide(self._seed, occasion, number)
            try:
                answer = await speaker.answer(
                    Ask(messages, settings.reply_tokens, settings.temperature, seed, schema=schema)
                )
            except Refused as refusal:
                return str(refusal)
            except Unavailable as outage:
                raise SaltusError(f"the writer is not to be reached: {outage}") from None
            return "it ran past writer.reply_tokens" if answer.cut_off else read_form(answer.text, form)

        if not prompts:
            return []
        speaker = self._speaker
        replies = speaker.run(gather(one(number, prompt) for number, prompt in enumerate(prompts)))
        faults = [reply for reply in replies if isinstance(reply, str)]
        if faults and not self.invalid:
            log.warning(
                "dropping an invalid reply of the writer (%s); later ones are only counted", faults[0]
            )
        self.invalid += len(faults)
        return [None if isinstance(reply, str) else reply for reply in replies]

    def write_while_affordable(
        self, prompts: Sequence[str], form: type[Form], occasion: object
    ) -> list[Form | None]:
        """For training, which goes on with the text that it has once the budget is spent."""
        try:
            return [] if self._spent else self.write(prompts, form, occasion)
        except OutOfBudget as spent:
            log.warning("%s, so the writer is asked no more; the weights train on", spent)
            self._spent = True
            return []
