"""The conditions under which a model was tested, which a request gets unless it asks for others."""

from collections.abc import Sequence
from dataclasses import dataclass

from saltus.engine.tool_syntax import Message
from saltus.records import Ids
from saltus.rollout.chat import without_results


@dataclass(frozen=True)
class Tested:
    """The defaults are those of a plain model, which has no test."""

    temperature: float = 1.0
    reply_tokens: int = 0
    choices: tuple[Ids, ...] | None = None
    """The replies that every call was confined to."""
    needs_choices: str | None = None
    """Why each request must give its own, if it must."""
    reasoning_tokens: int = 0
    """How many the model could write in a reasoning block before it replied."""
    closes_reasoning: bool = False
    """Whether a reasoning block that the chat template opens was closed for the model."""
    system: str | None = None
    """The system prompt of every episode."""
    instruction: str = ""
    """What opened the system prompt."""
    history: int | None = None
    """How many earlier turns the model saw; `None` for all."""

    def shown(self, messages: Sequence[Message]) -> list[Message]:
        """A request's messages, as the test would have shown them."""
        has_system = messages[0]["role"] == "system"
        given, rest = messages[0]["content"] if has_system else None, list(messages[has_system:])
        if self.history is not None:
            roles = [message["role"] == "assistant" for message in rest]
            starts = [i for i in range(1, len(rest)) if roles[i - 1] and not roles[i]]
            if len(starts) > self.history:
                first = starts[-self.history - 1]
                end = starts[-self.history] if self.history else len(rest)
                rest = [*without_results(rest[first:end]), *rest[end:]]
        if self.system and (given is None or (given and self.system.endswith(f"\n\n{given}"))):
            system = self.system  # A source may have put an instruction before the environment's.
        elif self.instruction and not (given or "").startswith(self.instruction):
            system = "\n\n".join(filter(None, [self.instruction, given]))
        else:
            return [*messages[:has_system], *rest]
        return [{"role": "system", "content": system}, *rest]
