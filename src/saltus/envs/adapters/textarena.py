"""TextArena's games, for one player or two."""

import random
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from saltus import parts
from saltus.envs.adapters.games import making, no_downloads, seeded
from saltus.envs.common import key_of
from saltus.envs.contract import Observation, Outcome, Split
from saltus.errors import SaltusError, unknown
from saltus.extras import require
from saltus.records import Task

LISTING = re.compile(r"(?:available|valid) (?:moves|actions)(?: are)?: (.*)", re.IGNORECASE)


def random_opponent(transcript: str, choices: list[str] | None) -> str:
    if not choices:
        raise SaltusError(
            'this game does not list its moves; set env.opponent to "self" or ./file.py:function'
        )
    return random.choice(choices)


@dataclass
class _Seat:
    """The messages and the legal moves that one player has been given."""

    rules: str = ""
    transcript: list[str] = field(default_factory=list)
    choices: list[str] | None = None
    board: str | None = None


class TextArena:
    """`opponent` is "random", "self" (the model), or a function of a seat's transcript and its legal moves.

    Unless `seat` is fixed, each deal is two tasks, one from either seat. `options` go to the game.
    """

    own_process = True  # Games draw from the global `random`.
    concurrency = 8
    imports = ("textarena", "nltk")

    def __init__(
        self,
        game: str = "TicTacToe-v0",
        players: Literal[1, 2] = 2,
        opponent: str = "random",
        seat: Literal[0, 1] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        require("textarena", "textarena")
        import textarena
        from textarena.envs.registration import ENV_REGISTRY

        if game not in ENV_REGISTRY:
            raise unknown("TextArena game", game, ENV_REGISTRY)
        if players == 1 and (seat or opponent != "random"):
            raise SaltusError("env.seat and env.opponent are for two players, and env.players is 1")
        self.version, self.players, self.fixed_seat = textarena.__version__, players, seat
        self.opponent = (
            None if opponent == "self" else parts.load(opponent, {"random": random_opponent}, "opponent")
        )
        with making(game, ImportError, TypeError), no_downloads():
            self.game = self.bare = textarena.make(game, **(options or {}))
        while isinstance(self.bare, textarena.Wrapper):  # Wrappers repeat the whole history every turn.
            self.bare = self.bare.env

    def tasks(self, split: Split) -> list[Task]:
        return seeded(split)

    def reset(self, task: Task, seed: int) -> Observation:
        deal, seat = task.data["seed"], self.fixed_seat
        if seat is None:
            deal, seat = divmod(deal, self.players)
        self.seat: int = seat
        try:
            with no_downloads():
                self.game.reset(num_players=self.players, seed=deal)
        except AssertionError as error:
            raise SaltusError(f"env.players = {self.players} does not suit this game: {error}") from None
        self.seats = [_Seat() for _ in range(self.players)]
        self.over = self.refused = False
        self._watch_refusals()
        self._let_opponent_move()
        if self.over:
            raise SaltusError("the game ended before the player's first move; check env.opponent")
        observation = self._look()
        # A system prompt is shared by both sides, so with "self" each has its rules in its first observation.
        self.instructions = self.seats[self.seat].rules if self.opponent else None
        return observation

    def details(self) -> dict[str, Any]:
        return {"seat": self.seat}

    def reseed(self, seed: int) -> None:
        random.seed(seed)

    def step(self, action: str) -> Outcome:
        self._move(action)
        valid = not self.refused
        self._let_opponent_move()
        if not self.over:
            return Outcome(self._look(), valid=valid)
        payoffs, info = self.bare.close()
        rewards = [float(payoffs[seat]) for seat in range(self.players)]
        if self.refused:  # Some games give reward for how near the player had come.
            rewards[self.mover] = min(rewards[self.mover], 0.0)
        player_reward = rewards[self.seat]
        signals = {f"reward_seat_{seat}": reward for seat, reward in enumerate(rewards)}
        if self.players == 2:
            margin = player_reward - rewards[1 - self.seat]
            signals |= {"win": float(margin > 0), "draw": float(margin == 0), "loss": float(margin < 0)}
        news = self._read(self.seat, self.bare.state.observations[self.seat])
        text = f"{news}\n{info[self.seat].get('reason', '')}".strip()
        forfeited = self.opponent and self.refused and self.mover != self.seat
        return Outcome(
            Observation(text, state=key_of("over", rewards)),
            player_reward,
            terminated=True,
            success=margin > 0 if self.players == 2 else player_reward >= 1,
            valid=valid,
            signals=signals,
            unscored="the opponent forfeited by invalid moves" if forfeited else None,
        )

    def _watch_refusals(self) -> None:
        """Detect invalid moves, which a game reports only in prose, and only to the player who made them."""
        refuse = self.bare.state.set_invalid_move

        def noting(*arguments: Any, **named: Any) -> Any:
            self.refused = True
            return refuse(*arguments, **named)

        self.bare.state.set_invalid_move = noting

    def _move(self, action: str) -> None:
        self.mover, self.refused = self.bare.state.current_player_id, False
        self.seats[self.mover].transcript.append(f"You: {action}")
        self.over = self.game.step(action)[0]

    def _let_opponent_move(self) -> None:
        while self.opponent and not self.over and self.bare.state.current_player_id != self.seat:
            other = self.seats[1 - self.seat]
            self._read(*self.bare.get_observation())
            self._move(self.opponent("\n".join([other.rules, *other.transcript]), other.choices))

    def _look(self) -> Observation:
        number, messages = self.bare.get_observation()
        seat, state = self.seats[number], self.bare.state
        opening = not seat.transcript and not self.opponent
        text = self._read(number, messages)
        if opening:
            text = f"{seat.rules}\n{text}".strip()
        # On a board, two orders of the same moves meet. Elsewhere, all that the player knows must match.
        known = seat.board if seat.board and "board" in (state.game_state or {}) else seat.transcript
        key = key_of(number, known, state.error_count)
        return Observation(
            text or "Your move.", seat.choices, key, actor=None if number == self.seat else "opponent"
        )

    def _read(self, number: int, messages: list[tuple[int, str, Any]]) -> str:
        """Return a seat's new messages, without echoes of its own moves or superseded boards."""
        seat, lines = self.seats[number], list[str]()
        if not (self.refused and self.mover == number):
            seat.choices = None
        for sender, message, kind in messages:
            if kind.name == "PROMPT":
                seat.rules = f"{seat.rules}\n{message}".strip()
            elif kind.name == "PLAYER_ACTION":
                lines += [f"Player {sender}: {message}"] if sender != number else []
            else:
                if kind.name == "GAME_BOARD":
                    heading = message.partition("\n")[0]
                    lines = [line for line in lines if line.partition("\n")[0] != heading]
                    seat.board = message
                if kind.name != "GAME_ADMIN" and (listing := LISTING.search(message)):
                    seat.choices = re.findall(r"\[[^\[\]]+\]", listing[1]) or None
                lines.append(message)
        seat.transcript += lines
        return "\n".join(lines).strip()
