"""A talk between a customer and an agent that has tools, as in `support` and tau-bench."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from saltus.endpoint import EndpointSettings, Unavailable
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome
from saltus.envs.remote import ask
from saltus.envs.tools.toolbox import Toolbox
from saltus.errors import SaltusError
from saltus.records import as_text

STOP = "###STOP###"
GREETING, CLOSING, OVER = "Hello. How can I help?", "Is there anything else?", "The conversation is over."
GO_AHEAD = "Yes, please go ahead with what I asked."
_OFFER = re.compile(r"\b(else|more|further|other|another)\b[^.!?]*\?[^?]*$", re.IGNORECASE)
ROLE = """\
Play a customer who is writing to a company's agent. This is your situation:
{scenario}
Write only the customer's next message, briefly and in your own words. Give details when you are asked for \
them, and invent none. Once the agent has done all that you want, or has finally refused, write only {stop}"""


class Customer:
    """Says the lines of a script in turn. With an endpoint, it acts out the scenario instead."""

    def __init__(self, script: Sequence[str], scenario: str, endpoint: EndpointSettings | None) -> None:
        self._script, self._endpoint = iter(script), endpoint
        self.has_left = False
        """Whether its last words came with the stop mark. The agent may still act on them."""
        self._has_agreed = False
        self._messages = [{"role": "system", "content": ROLE.format(scenario=scenario, stop=STOP)}]

    async def answer(self, heard: str) -> str | None:
        """`None` if the customer has nothing more to say."""
        if self.has_left:
            return None
        if not self._endpoint:
            return next(self._script, None) or self._agreement(heard)
        self._messages.append({"role": "user", "content": heard.strip() or "(silence)"})
        try:
            text = await ask(self._endpoint, self._messages)
        except Unavailable as outage:
            raise SaltusError(f"the customer's endpoint {outage}") from None
        self._messages.append({"role": "assistant", "content": text})
        self.has_left = STOP in text
        words = text.replace(STOP, "").strip()
        return words if re.search(r"\w", words) or not self.has_left else None

    def _agreement(self, heard: str) -> str | None:
        """A script that has run out still answers one question, or asking before acting would fail."""
        if self._has_agreed or "?" not in heard or _OFFER.search(heard):
            return None
        self._has_agreed = True
        return GO_AHEAD


class Conversation(ABC):
    """An action holds calls, or else is said to the customer. It ends when the customer leaves."""

    concurrency = 32
    idle_action = "I am sorry, but I cannot help with that."
    max_steps: int
    toolbox = Toolbox()
    final_tools: tuple[str, ...] = ()
    """A call to one of these ends it too."""

    @abstractmethod
    async def settle(self, last: Observation, in_time: bool) -> Outcome:
        """Judge the episode. It is asked once."""

    async def begin(self, customer: Customer, reference: Sequence[str]) -> Observation:
        self._customer, self._to_do, self._steps = customer, list(reference), 0
        if (opening := await customer.answer(GREETING)) is None:
            raise SaltusError("the customer left without a word; check the task's scenario, and the model")
        self.transcript = [("Customer", opening)]
        return self._show(opening)

    def said_by(self, speaker: str) -> list[str]:
        return [text for who, text in self.transcript if who == speaker]

    async def step(self, action: str) -> Outcome:
        self._steps += 1
        if self._to_do[:1] == [action]:
            del self._to_do[0]
        if outcome := await self.toolbox.run(action):
            assert isinstance(outcome.observation, Observation)
            text: str | None = as_text(outcome.observation.content)
            self.transcript += [("Agent's call", action), ("Tools", text or "")]
            over = any(map(self.toolbox.called, self.final_tools))
        else:
            outcome, text = Outcome("", valid=bool(action.strip())), await self._customer.answer(action)
            self.transcript += [("Agent", action), *([] if text is None else [("Customer", text)])]
            over = text is None
        seen = self._show(OVER if text is None else text)
        if not over and self._steps < self.max_steps:
            return replace(outcome, observation=seen)
        over = over or self._customer.has_left
        last = await self.settle(seen, over)
        signals = {**outcome.signals, **last.signals}
        return replace(last, terminated=over, truncated=not over, valid=outcome.valid, signals=signals)

    def _show(self, text: str) -> Observation:
        """Situations match if the customer has said the same, and the same calls have succeeded."""
        made = [call for call in self.toolbox.calls if not call.failed]
        return self.toolbox.show(text, key_of(self.said_by("Customer"), made))

    def expert(self) -> str:
        return self._to_do[0] if self._to_do else CLOSING

    async def close(self) -> None:
        await self.toolbox.close()
