"""What agents with roles share: asking a role, and telling the environment's tools from its answers."""

from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import Any

from saltus.engine.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.records import Content, joined
from saltus.rollout.game import Game
from saltus.rollout.policy import Lesson, Policy
from saltus.seeds import derive

Prompts = dict[str, str] | None
"""For some roles, a system prompt in place of the agent's own."""


def saying(text: str | None) -> Lesson:
    """The lesson that is the same whatever the teacher would do."""
    return lambda action: text


class Roles:
    """One episode's roles. Each is asked afresh, and sees only its prompt and the lines that it is given."""

    def __init__(self, env: Game, model: Policy, prompts: Mapping[str, str], answer: str = "") -> None:
        self.env, self._model, self._prompts, self._answer = env, model, prompts, answer
        self.draw = Random(derive(env.attempt.own_seed, "cast"))

    async def ask(
        self,
        role: str,
        lines: Iterable[Content],
        choices: Sequence[str] | None = None,
        lesson: Lesson = lambda action: action,
        *,
        tokens: int | None = None,
        acts: bool = False,
    ) -> str:
        """The role's reply, without reasoning. One that `acts` is shown the environment's tool schemas."""

        def fitting(action: str) -> str | None:
            said = lesson(action)
            return self.draw.choice(choices) if choices and said not in choices else said

        system = joined([self.env.instructions or "", self._prompts[role]])
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        # An endpoint in the model's place is never taught, and takes no lesson.
        taught: dict[str, Any] = {"lesson": fitting} if getattr(self._model, "is_taught", False) else {}
        reply = await self._model.chat(
            [*messages, {"role": "user", "content": joined(lines)}],
            choices=choices,
            tools=self.env.observation.tools if acts else None,
            max_tokens=tokens,
            role=role,
            **taught,
        )
        return reply.action

    async def run(self, command: str) -> Content:
        """Play a command. Gives it and its result, as a note for other roles."""
        await self.env.step(command)
        return joined([f"{command}:", self.env.observation.content], " ")

    async def answer(self, role: str, lines: Iterable[Content]) -> None:
        """Have the role give the final answer."""

        def lesson(action: str) -> str | None:
            return action if self.is_answer(action) else None

        await self.env.step(await self.ask(role, lines, self._commands(answers=True), lesson, acts=True))

    def is_answer(self, action: str) -> bool:
        return action.lower().startswith(self._answer.lower())

    @property
    def tools(self) -> list[str] | None:
        """The legal commands that are no answer, where the environment lists them."""
        return self._commands(answers=False)

    def _commands(self, answers: bool) -> list[str] | None:
        if not (choices := self.env.observation.choices):
            return None
        if not (found := [choice for choice in choices if self.is_answer(choice) == answers]):
            raise SaltusError(
                f"{'none' if answers else 'each'} of the environment's choices starts with agent.answer = "
                f"{self._answer!r}; this agent needs commands that look things up, and one that answers"
            )
        return found
