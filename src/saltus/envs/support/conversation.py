"""A dialogue between a simulated customer and an agent with tools, as in `support` and tau-bench."""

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
    """A simulated user who follows a script or, given an endpoint, has a model act out the scenario."""

    def __init__(self, script: Sequence[str], scenario: str, endpoint: EndpointSettings | None) -> None:
        self._script, self._endpoint = iter(script), endpoint
        self.has_left = False
        """Whether its last message came with the stop token. The agent may still act on that message."""
        self._has_agreed = False
        self._messages = [{"role": "system", "content": ROLE.format(scenario=scenario, stop=STOP)}]

    async def answer(self, message: str) -> str | None:
        """Return the customer's next message, or `None` if there is nothing more to say."""
        if self.has_left:
            return None
        if not self._endpoint:
            return next(self._script, None) or self._agreement(message)
        self._messages.append({"role": "user", "content": message.strip() or "(silence)"})
        try:
            text = await ask(self._endpoint, self._messages)
        except Unavailable as outage:
            raise SaltusError(f"the customer's endpoint {outage}") from None
        self._messages.append({"role": "assistant", "content": text})
        self.has_left = STOP in text
        words = text.replace(STOP, "").strip()
        return words if re.search(r"\w", words) or not self.has_left else None

    def _agreement(self, message: str) -> str | None:
        """Agree once after the script has run out, or an agent that asks before acting would fail."""
        if self._has_agreed or "?" not in message or _OFFER.search(message):
            return None
        self._has_agreed = True
        return GO_AHEAD


class Conversation(ABC):
    """A base for dialogues. An action is tool calls, or else a message. The customer ends the episode."""

    concurrency = 32
    idle_action = "I am sorry, but I cannot help with that."
    max_steps: int
    toolbox = Toolbox()
    final_tools: tuple[str, ...] = ()
    """A call to one of these tools also ends the episode."""

    @abstractmethod
    async def settle(self, last: Observation, in_time: bool) -> Outcome:
        """Score the finished episode. It is called once."""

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
            done = any(map(self.toolbox.called, self.final_tools))
        else:
            outcome, text = Outcome("", valid=bool(action.strip())), await self._customer.answer(action)
            self.transcript += [("Agent", action), *([] if text is None else [("Customer", text)])]
            done = text is None
        observation = self._show(OVER if text is None else text)
        if not done and self._steps < self.max_steps:
            return replace(outcome, observation=observation)
        done = done or self._customer.has_left
        last = await self.settle(observation, done)
        signals = {**outcome.signals, **last.signals}
        return replace(last, terminated=done, truncated=not done, valid=outcome.valid, signals=signals)

    def _show(self, text: str) -> Observation:
        """Build an observation. Two states match if the customer's messages and the successful calls do."""
        succeeded = [call for call in self.toolbox.calls if not call.failed]
        return self.toolbox.show(text, key_of(self.said_by("Customer"), succeeded))

    def expert(self) -> str:
        return self._to_do[0] if self._to_do else CLOSING

    async def close(self) -> None:
        await self.toolbox.close()
