"""GEM's games, and the one-turn puzzles of Reasoning Gym that it wraps."""

import inspect
import re
from typing import Any

from saltus.envs.adapters.games import making, no_downloads, seeded
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split
from saltus.envs.worker import seed_globals
from saltus.errors import SaltusError, unknown
from saltus.extras import require
from saltus.records import Task

RUNS_CODE = re.compile(r"(?<![\w.])(eval|exec)\(|parse_expr|sympify|sympy\.parsing")


class _Refusal(float):
    """A reward that marks an invalid move. GEM has no flag for that, and may give 0 as for a good move."""


class GEM:
    """A GEM game, whose id starts with `game:` or `rg:`. `options` go to it. Moves are in `\\boxed{}`."""

    own_process = True  # A reset seeds the global generators, which the game goes on to use.
    concurrency = 4
    imports = ("gem", "nltk")

    def __init__(
        self, game: str = "game:GuessTheNumber-v0-easy", options: dict[str, Any] | None = None
    ) -> None:
        require("gem", "gem")
        from gem.envs.registration import ENV_REGISTRY
        from gem.utils.constants import LanguageGameReward

        if game not in ENV_REGISTRY:
            raise unknown("GEM environment", game, ENV_REGISTRY)
        if not game.startswith(("game:", "rg:")):
            raise SaltusError(f"{game} downloads data or runs code; use the math, code or search environment")
        for name in ("format_error_reward", "invalid_action_reward"):
            setattr(LanguageGameReward, name, _Refusal(getattr(LanguageGameReward, name)))
        self.name, self.options, self.puzzle = game, options or {}, game.startswith("rg:")

    def tasks(self, split: Split) -> list[Task]:
        self._make(0)  # So that a game that cannot be played is refused before the run starts.
        return seeded(split)

    def reset(self, task: Task, seed: int) -> Observation:
        self.game = self._make(task.data["seed"])
        text, info = self.game.reset(seed=task.data["seed"])
        self.instructions = "Put your final answer in \\boxed{}." if self.puzzle else text.strip()
        self.history: list[str] = []
        return self._look(text if self.puzzle else "", info)

    def reseed(self, seed: int) -> None:
        seed_globals(seed)

    def step(self, action: str) -> Outcome:
        text, reward, done, truncated, info = self.game.step(action)
        if self.puzzle:
            return Outcome("", reward, terminated=True, success=reward >= 1, valid="\\boxed" in action)
        # A game that runs out of turns says that it is over too, and may reward a near miss.
        won = done and "Congratulations!" in text
        observation, truncated = self._look(text, {} if done else info), truncated and not won
        return Outcome(
            observation,
            float(reward),
            done and not truncated,
            truncated,
            won,
            not isinstance(reward, _Refusal),
        )

    def _look(self, text: str, info: dict[str, Any]) -> Observation:
        """Build an observation. The suffix holds the board, and nothing else in `info` is for the player."""
        self.history.append(f"{text.strip()}\n{info.get('suffix', '')}".strip())
        return Observation(self.history[-1] or "Your move.", state=key_of(self.history))

    def _make(self, seed: int) -> Any:
        import gem

        # Left alone, a puzzle's reset picks from the same 500 questions whatever the split.
        puzzle_options = {"seed": seed, "size": 1} if self.puzzle else {}
        with making(self.name, ImportError, TypeError), no_downloads():
            game = gem.make(self.name, **self.options | puzzle_options)
        known = [
            name for name in inspect.signature(type(game)).parameters if name not in ("_", *puzzle_options)
        ]
        for name in self.options:  # Games swallow the options that they do not know.
            if name not in known:
                raise unknown("key of env.options", name, known)
        if self.puzzle and RUNS_CODE.search(inspect.getsource(inspect.getmodule(game.ds) or type(game.ds))):
            raise SaltusError(
                f"{self.name} may run an answer as code, with no sandbox; choose another puzzle"
            )
        return game
