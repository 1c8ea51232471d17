"""The conditions under which a model was evaluated, which are the defaults for its requests."""

from collections.abc import Sequence
from dataclasses import dataclass

from saltus.engine.chat.tool_syntax import Message
from saltus.records import Ids
from saltus.rollout.chat import without_results


@dataclass(frozen=True)
class EvalConditions:
    """A run's evaluation settings. The defaults are for a plain model, which has no evaluation."""

    temperature: float = 1.0
    reply_tokens: int = 0
    choices: tuple[Ids, ...] | None = None
    """The replies that decoding was constrained to, if they were the same in every call."""
    needs_choices: str | None = None
    """If each request must give its own choices, the reason why."""
    reasoning_tokens: int = 0
    """The token budget of the reasoning block before a reply."""
    closes_reasoning: bool = False
    """Whether a reasoning block that the chat template opens was closed for the model."""
    system: str | None = None
    """The system prompt of every episode."""
    instruction: str = ""
    """The text that was put at the start of the system prompt."""
    history: int | None = None
    """How many earlier turns the model saw; `None` for all."""

    def apply_to(self, messages: Sequence[Message]) -> list[Message]:
        """A request's messages, with the evaluation's system prompt and history window."""
        has_system = messages[0]["role"] == "system"
        client_system, rest = messages[0]["content"] if has_system else None, list(messages[has_system:])
        if self.history is not None:
            is_assistant = [message["role"] == "assistant" for message in rest]
            starts = [i for i in range(1, len(rest)) if is_assistant[i - 1] and not is_assistant[i]]
            if len(starts) > self.history:
                first = starts[-self.history - 1]
                end = starts[-self.history] if self.history else len(rest)
                rest = [*without_results(rest[first:end]), *rest[end:]]
        if self.system and (
            client_system is None or (client_system and self.system.endswith(f"\n\n{client_system}"))
        ):
            system = self.system  # A source may have put an instruction before the environment's.
        elif self.instruction and not (client_system or "").startswith(self.instruction):
            system = "\n\n".join(filter(None, [self.instruction, client_system]))
        else:
            return [*messages[:has_system], *rest]
        return [{"role": "system", "content": system}, *rest]
