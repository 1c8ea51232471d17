"""What multi-agent teams share: prompting a role, and telling an environment's lookups from its answers."""

from collections.abc import Iterable, Mapping, Sequence
from random import Random

from saltus.engine.chat.tool_syntax import Message
from saltus.errors import SaltusError
from saltus.records import Content, joined
from saltus.rollout.game import Game
from saltus.rollout.policy import Lesson, Policy
from saltus.seeds import derive

Prompts = dict[str, str] | None
"""System prompts by role, which replace the agent's defaults."""


def teach(target: str | None) -> Lesson:
    """Return a lesson whose target does not depend on the teacher's action."""
    return lambda action: target


class Team:
    """One episode's roles. A role has no history: it sees its system prompt and the lines that it is given.

    An action that starts with `answer_prefix` is a final answer, and any other is a lookup.
    """

    def __init__(self, env: Game, model: Policy, prompts: Mapping[str, str], answer_prefix: str = "") -> None:
        self.env, self._model, self._prompts, self._answer_prefix = env, model, prompts, answer_prefix
        self.rng = Random(derive(env.attempt.sampling_seed, "cast"))

    async def ask(
        self,
        role: str,
        lines: Iterable[Content],
        choices: Sequence[str] | None = None,
        lesson: Lesson = lambda action: action,
        *,
        max_tokens: int | None = None,
        with_tools: bool = False,
    ) -> str:
        """Return the role's reply without its reasoning, even if it was cut off.

        In a warm-up, a target that is not among the `choices` is replaced by a random one of them.
        """

        def legal_lesson(action: str) -> str | None:
            target = lesson(action)
            return self.rng.choice(choices) if choices and target not in choices else target

        system = joined([self.env.instructions or "", self._prompts[role]])
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        reply = await self._model.chat(
            [*messages, {"role": "user", "content": joined(lines)}],
            choices=choices,
            tools=self.env.observation.tools if with_tools else None,
            max_tokens=max_tokens,
            role=role,
            lesson=legal_lesson,
        )
        return reply.action

    async def run(self, command: str) -> Content:
        """Play a command, and return it with its result as a note for other roles."""
        await self.env.step(command)
        return joined([f"{command}:", self.env.observation.content], " ")

    async def answer(self, role: str, lines: Iterable[Content]) -> None:
        """Have the role give the final answer, and play it."""

        def lesson(action: str) -> str | None:
            return action if self.is_answer(action) else None

        answers = self._choices(answers=True)
        await self.env.step(await self.ask(role, lines, answers, lesson, with_tools=True))

    def is_answer(self, action: str) -> bool:
        return action.lower().startswith(self._answer_prefix.lower())

    @property
    def lookups(self) -> list[str] | None:
        """The legal actions that are not answers, or `None` if the environment lists no choices."""
        return self._choices(answers=False)

    def _choices(self, answers: bool) -> list[str] | None:
        if not self.env.observation.choices:
            return None
        choices = [choice for choice in self.env.observation.choices if self.is_answer(choice) == answers]
        if not choices:
            raise SaltusError(
                f"{'none' if answers else 'each'} of the environment's choices starts with agent.answer = "
                f"{self._answer_prefix!r}; this agent needs commands that look things up, "
                "and one that answers"
            )
        return choices
