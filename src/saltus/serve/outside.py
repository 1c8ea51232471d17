"""An agent written with another library, as an environment: its requests are the observations."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from saltus import extras, parts
from saltus.engine.template import CLOSE
from saltus.engine.tool_syntax import Message, calls_in
from saltus.engine.tree import shared_length
from saltus.envs import Observation, Outcome
from saltus.envs.host import EnvironmentFailure
from saltus.envs.taskfiles import SplitBy, read_tasks
from saltus.errors import SaltusError, blame
from saltus.records import Task
from saltus.rollout import Game, Policy, RolloutSettings, chat
from saltus.rollout.game import EpisodeOver
from saltus.rollout.hooks import STOPPED
from saltus.serve.access import listen
from saltus.serve.answers import Answer, whole
from saltus.serve.functions import Running
from saltus.serve.protocol import Chat, Refusal, unsupported
from saltus.toolcalls import read_calls, write_results

log = logging.getLogger("saltus")

_live: dict[str, "Outside"] = {}


@dataclass
class Ask:
    """A request of the function's."""

    chat: Chat
    result: asyncio.Future[Answer | Refusal] = field(default_factory=asyncio.Future)
    answer: Answer | None = None
    """Made ready by `relay`, and sent by `step`."""
    abandoned: bool = False


class Outside:
    """`function(task, base_url)` plays an episode through the chat API, and returns the reward.

    `tasks` is a task file, or a function from a split's name to its tasks.
    """

    name = "policy"
    side_effects = True
    concurrency = 32

    def __init__(
        self,
        function: str,
        tasks: Annotated[str, Field(pattern=r"\w:\w+$")] | Path | None = None,
        split_by: SplitBy = "question",
    ) -> None:
        extras.require("serve", "fastapi", "uvicorn")
        self._function, self._secret = parts.load(function, {}, "function"), secrets.token_urlsafe(24)
        self.tasks: Callable[..., Any] | None = None
        if isinstance(tasks, Path):
            self.tasks = partial(read_tasks, tasks, None, read=dict, split_by=split_by)
        elif tasks:
            self.tasks = parts.load(tasks, {}, "function")
        self.asks: list[Ask] = []
        self._answered = 0
        self._news = asyncio.Event()
        self._running: Running | None = None
        self._returned: list[Any] = []

    @property
    def asked(self) -> Ask:
        """The request whose turn it is."""
        return self.asks[self._answered]

    @property
    def raised(self) -> bool:
        return isinstance(self._returned[0], BaseException)

    async def reset(self, task: Task, seed: int) -> Observation:
        _live[self._secret] = self
        url = f"http://127.0.0.1:{_start_server()[0]}/{self._secret}/v1"
        self._running = Running(partial(self._function, task, url), self._finish)
        await self._until(lambda: self.asks)
        if not self.asks:
            self._reward()
            raise EnvironmentFailure("error", "env.function returned without a chat request to its base_url")
        return self._look()

    async def step(self, action: str) -> Outcome:
        ask, calls = self.asked, tuple(read_calls(action) if self.asked.chat.schemas else ())
        ask.answer = ask.answer or Answer("" if calls else action, calls=calls)
        if not ask.result.done():
            ask.result.set_result(ask.answer)
        self._answered += 1
        await self._until(lambda: len(self.asks) > self._answered)
        return Outcome("", self._reward(), terminated=True) if self._returned else Outcome(self._look())

    async def wind_up(self, why: str) -> float:
        """Refuse all further requests. The function may still give a reward; if it raises, that is 0."""
        self._shut(why)
        await self._until(lambda: False)
        return 0.0 if self.raised else self._reward()

    async def close(self) -> None:
        self._shut("the episode is over")
        if self._running:
            self._running.cancel()

    async def answer(self, chat: Chat, show: Callable[[Answer], None], retry: bool) -> Answer:
        _find(self._secret)  # The episode may have ended while the request was read.
        if chat.demands_call:
            raise unsupported("tool_choice", " in an episode")
        if chat.choices:
            raise unsupported("choices", " in an episode")
        repeated = (ask for ask in reversed(self.asks) if ask.chat == chat and (retry or ask.abandoned))
        if ask := next(repeated, None):
            _note(
                "env.function retried a request, which is one step all the same; raise its client's timeout."
            )
        else:
            self.asks.append(ask := Ask(chat))
            self._news.set()
        ask.abandoned = False
        try:
            result = await asyncio.shield(ask.result)
        except asyncio.CancelledError:
            ask.abandoned = True
            raise
        if isinstance(result, Refusal):
            raise result
        return result

    def _finish(self, result: Any) -> None:
        self._returned.append(result)
        self._shut("the episode is over")
        self._news.set()

    def _shut(self, why: str) -> None:
        _live.pop(self._secret, None)
        for ask in self.asks:
            if not ask.result.done():
                ask.result.set_result(Refusal(why, code="episode_over"))

    async def _until(self, ready: Callable[[], object]) -> None:
        while not (self._returned or ready()):
            self._news.clear()
            await self._news.wait()

    def _reward(self) -> float:
        if isinstance(result := self._returned[0], BaseException):
            raise EnvironmentFailure("error", f"env.function {blame(result)}".replace(self._secret, "..."))
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(result):
                return float(result)
        raise EnvironmentFailure("error", f"env.function returns a finite number, not {result!r:.80}")

    def _look(self) -> Observation:
        """The messages with which the request goes beyond every earlier one and its answer."""
        history = self.asked.chat.history
        gists, known = list(map(_gist, history)), []
        if not self._answered and history[0]["role"] == "system":
            self.instructions, known = history[0]["content"], [gists[:1]]
        for ask in self.asks[: self._answered]:
            assert ask.answer
            known.append([*map(_gist, ask.chat.history), ("assistant", ask.answer.content, ask.answer.calls)])
        old = max((shared_length(gists, earlier) for earlier in known), default=0)
        new = history[old:] or history[-1:]
        texts = [write_results([m["content"]]) if m["role"] == "tool" else m["content"] for m in new]
        return Observation("\n".join(filter(None, texts)), tools=self.asked.chat.schemas)


async def relay(env: Game, model: Policy) -> None:
    """The agent for `outside`: it puts each request to the model as it came, one at a time."""
    outside = env.host.env
    if not isinstance(outside, Outside):  # Another member of a mix, or a warm-up on stored episodes.
        await chat(env, model)
        return
    # Clients get a reply without the white space around it. With that back in place, its ids are reused.
    written: dict[tuple[int, str], str] = {}
    with suppress(EpisodeOver):
        while not env.done:
            ask, history = outside.asked, outside.asked.chat.history
            messages = [
                {**m, "content": written.get((at, m["content"]), m["content"])}
                if m["role"] == "assistant"
                else m
                for at, m in enumerate(history)
            ]
            most, stop = _reply_tokens(ask.chat, env.settings), ask.chat.stop or ()
            try:
                reply = await model.chat(messages, tools=ask.chat.schemas, max_tokens=most, stop=stop)
            except SaltusError as error:  # These messages are the function's, and the next may do.
                env.abort("error", str(error))
            if reply.text.strip() == reply.content:
                written[len(history), reply.content] = reply.text
            opened = CLOSE in reply.text or bool(reply.reasoning and not reply.content)
            ask.answer = whole(
                ask.chat, reply.text, opened, reply.cut_off, env.calls[-1] if env.calls else None
            )
            await env.step(reply.action)
    if env.steps and env.ending in ("turn_limit", "context_length"):
        reward = await env.ask(float, "wind_up", f"the episode has ended by {env.ending}")
        env.steps[-1] = replace(env.steps[-1], reward=reward)
        if outside.raised:  # It gave no reward, and 0 must not beat losing.
            env.details[STOPPED] = True


def _reply_tokens(chat: Chat, settings: RolloutSettings) -> int:
    """The run's settings rule. Each kind of wish that they overrule is noted once."""
    if chat.temperature not in (None, settings.temperature):
        _note("env.function asks for a temperature, but rollout.temperature and eval.temperature rule.")
    if chat.seed is not None:
        _note("env.function asks for a seed, but the run's own rules, so that a group's episodes differ.")
    if (chat.reply_tokens or 0) > settings.reply_tokens:
        _note(
            f"env.function asks for longer replies, but rollout.reply_tokens = {settings.reply_tokens} rules."
        )
    return min(chat.reply_tokens or settings.reply_tokens, settings.reply_tokens)


def _gist(message: Message) -> tuple[Any, ...]:
    """What is left of a message however a library writes it."""
    return message["role"], message["content"].strip(), tuple(calls_in(message))


@cache
def _note(text: str) -> None:
    log.info(text)


def _find(secret: str) -> Outside:
    if secret not in _live:
        raise Refusal("no episode is being played at this URL", status=404, code="episode_over")
    return _live[secret]


@cache
def _start_server() -> tuple[int, asyncio.Task[None]]:
    """One for all episodes, which lasts as long as the process. Its port, and the task to hold on to."""
    from saltus.serve.server import Server

    listener = listen("127.0.0.1", 0)
    return listener.getsockname()[1], asyncio.create_task(Server(_find, "/{secret}").run(listener))
