"""Describers put a Gymnasium environment into text. Each is made from the unwrapped one, after a reset."""

from typing import Any

from saltus.envs.common import key_of
from saltus.extras import require


class Taxi:
    actions = ("south", "north", "east", "west", "pick up", "drop off")
    instructions = (
        "Drive to the passenger, pick them up, and drop them off at the destination. Row 0 is north and "
        "column 0 is west. Walls part columns 1 and 2 in rows 0 and 1, and columns 0 and 1 and columns "
        "2 and 3 in rows 3 and 4."
    )
    invalid_reward = -1.0  # The cost of any step, or nonsense would earn more than driving.

    def __init__(self, game: Any) -> None:
        self.game, self.exact = game, not game.fickle_passenger  # `P` knows nothing of a change of mind.

    def describe(self, observation: int) -> str:
        row, column, passenger, destination = self.game.decode(observation)
        places = [f"row {r}, column {c}" for r, c in self.game.locs] + ["in the taxi"]
        trip = f"Passenger: {places[passenger]}. Destination: {places[destination]}."
        return f"Taxi: row {row}, column {column}. {trip}"

    def legal(self, observation: int) -> list[bool]:
        return list(self.game.action_mask(observation))


class CliffWalking:
    actions = ("up", "right", "down", "left")
    instructions = "Walk to row 3, column 11. Row 0 is the top. In row 3, columns 1 to 10 are a cliff."
    invalid_reward = -1.0

    def __init__(self, game: Any) -> None:
        self.columns = game.shape[1]

    def describe(self, observation: int) -> str:
        return "You are at row {}, column {}.".format(*divmod(observation, self.columns))

    def won(self, reward: float) -> bool:
        """Report a win for any end, since only the goal ends a walk, and even that step costs 1."""
        return True


class BabyAI:
    actions = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle", "done")

    def __init__(self, game: Any) -> None:
        self.game, self.instructions = game, f"Your mission: {game.mission}."
        self.bot: Any = None
        self.advice, self.advised_at = 0, -2

    @staticmethod
    def register() -> None:
        require("minigrid", "minigrid")
        from minigrid.envs.babyai.core import roomgrid_level

        # It prints each level that it rejects. Redirecting standard output would silence other threads too.
        vars(roomgrid_level)["print"] = lambda *words: None

    def describe(self, observation: Any) -> str:
        from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT

        view, things = observation["image"], []
        middle, last = len(view) // 2, len(view) - 1
        cells = [(last - y, x - middle, *view[x][y]) for x in range(len(view)) for y in range(len(view))]
        walls = set()
        for ahead, right, kind, colour, status in sorted(cells, key=lambda c: (c[0] + abs(c[1]), c[:2])):
            name, direction = IDX_TO_OBJECT[kind], (ahead > 0, right > 0, right < 0)
            if name in ("unseen", "empty") or not (ahead or right):
                continue
            if name != "wall":
                door = ("open ", "closed ", "locked ")[status] if name == "door" else ""
                things.append(f"{door}{IDX_TO_COLOR[colour]} {name} {_where(ahead, right)}")
            elif not (ahead and right) and direction not in walls:  # Only the nearest in a straight line.
                walls.add(direction)
                things.append(f"wall {_where(ahead, right)}")
        item = self.game.carrying
        carried = f"a {item.color} {item.type}" if item else "nothing"
        return f"You see: {'; '.join(things) or 'nothing'}. You carry {carried}."

    def state(self, observation: Any) -> str:
        game = self.game
        place = [int(number) for number in (*game.agent_pos, game.agent_dir)]
        return key_of(
            game.mission, game.grid.encode().tolist(), place, game.carrying and game.carrying.encode()
        )

    def expert(self, last_action: int | None) -> int:
        """Ask the package's bot, which must see every step. If it missed one, a new bot starts here."""
        from minigrid.utils.baby_ai_bot import BabyAIBot

        if self.advised_at == self.game.step_count - 1:
            self.advice = self.bot.replan(last_action)
        elif self.advised_at != self.game.step_count:
            self.bot = BabyAIBot(self.game)
            self.advice = self.bot.replan()
        self.advised_at = self.game.step_count
        return int(self.advice)


def _where(ahead: int, right: int) -> str:
    steps = {"ahead": ahead, "right": right, "left": -right}
    return ", ".join(f"{count} {way}" for way, count in steps.items() if count > 0)


BUILT_IN = {
    "Taxi": Taxi,
    "CliffWalking": CliffWalking,
    "CliffWalkingSlippery": CliffWalking,
    "BabyAI": BabyAI,
}
