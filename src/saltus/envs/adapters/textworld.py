"""TextWorld's games, generated here or made with its `tw-make`."""

import fcntl
import hashlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from saltus.envs.adapters.games import at_least_one, command_in, offered, seeded
from saltus.envs.common import key_of, unwritable_cache
from saltus.envs.contract import Observation, Outcome, Split, split_of
from saltus.errors import SaltusError
from saltus.extras import require
from saltus.files import cache_folder
from saltus.records import Task

ASKED = ("admissible_commands", "policy_commands", "objective", "facts", "score", "max_score", "won", "lost")
# The closing question, or else the prompt and a status line. Both count the moves.
TRAILER = re.compile(r"(You scored \d+ out of.*|\n>[^\n]*\s*)\Z", re.DOTALL)


class TextWorld:
    """Plays the .z8 games in `folder`, or else generates `games` for each split and keeps them in `cache`.

    Only admissible commands reach the interpreter, whose others save files, undo moves and ask questions.
    """

    own_process = True  # The interpreter is C, and the parser of game logic is one global object.
    concurrency = 8
    imports = ("textworld",)
    idle_action = "look"

    def __init__(
        self,
        folder: Path | None = None,
        games: int = 32,
        rooms: int = 2,
        objects: int = 4,
        quest_length: int = 2,
        cache: Path | None = None,
        max_steps: int = 20,
        hide: Sequence[str] = (),
    ) -> None:
        require("textworld", "textworld")
        import textworld

        at_least_one(
            games=games, rooms=rooms, objects=objects, quest_length=quest_length, max_steps=max_steps
        )
        self.version, self.folder, self.games = textworld.__version__, folder, games
        self.sizes = {"nb_rooms": rooms, "nb_objects": objects, "quest_length": quest_length}
        self.cache, self.max_steps, self.hide = cache or cache_folder("textworld"), max_steps, hide
        self.game: Any = None

    def tasks(self, split: Split) -> list[Task]:
        if not self.folder:
            return seeded(split, self.games)
        if not (files := sorted(self.folder.glob("*.z8"))):
            raise SaltusError(f"env.folder: there are no .z8 games in {self.folder}; tw-make writes them")
        for file in files:
            if not file.with_suffix(".json").is_file():
                raise SaltusError(f"{file} needs the .json file that tw-make wrote beside it")
        return [
            Task(file.stem, {"file": file.name})
            for file in files
            if split_of(hashlib.sha256(file.read_bytes()).hexdigest()) == split
        ]

    def reset(self, task: Task, seed: int) -> Observation:
        import textworld

        file = self.folder / task.data["file"] if self.folder else self._generated(task.data["seed"])
        self.game = textworld.start(str(file), textworld.EnvInfos(**dict.fromkeys(ASKED, True)))
        self.game_state, self.steps = self.game.reset(), 0
        self.instructions: str = self.game_state.objective
        _, heading, room = self.game_state.feedback.partition("-= ")  # A banner and the objective come first.
        return self._look(heading + room if heading else self.game_state.feedback)

    def step(self, action: str) -> Outcome:
        legal = {command_in(command): command for command in self.game_state.admissible_commands}
        command, before = legal.get(command_in(action)), self.game_state.score
        self.steps += 1
        if command:
            self.game_state = self.game.step(command)[0]
        done = self.game_state.won or self.game_state.lost
        return Outcome(
            self._look(self.game_state.feedback if command else "You cannot do that."),
            (self.game_state.score - before) / (self.game_state.max_score or 1),
            terminated=done,
            truncated=not done and self.steps >= self.max_steps,
            success=self.game_state.won,
            valid=command is not None,
        )

    def expert(self) -> str:
        """Return the first command of the package's plan, which it recomputes after every move."""
        return next(iter(self.game_state.policy_commands), "look")

    def close(self) -> None:
        if self.game:
            self.game.close()

    def _look(self, text: str) -> Observation:
        lines = [line.strip() for line in TRAILER.sub("", text).splitlines() if line.strip()]
        state = key_of(sorted(map(str, self.game_state.facts)), self.game_state.score)
        return Observation("\n".join(lines), offered(self.game_state.admissible_commands, self.hide), state)

    def _generated(self, seed: int) -> Path:
        """Return a game's file. One process compiles it, which takes seconds, while the others wait."""
        file = self.cache / f"{key_of(self.version, self.sizes)}-{seed}.z8"
        try:
            self.cache.mkdir(parents=True, exist_ok=True)
            with file.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not file.exists():
                    self._compile(seed, file)
        except OSError as error:
            raise unwritable_cache(self.cache, error) from None
        return file

    def _compile(self, seed: int, file: Path) -> None:
        import textworld

        with tempfile.TemporaryDirectory(dir=self.cache) as scratch:
            options = textworld.GameOptions()
            for name, value in {**self.sizes, "seeds": seed, "path": f"{scratch}/game.z8"}.items():
                setattr(options, name, value)
            compiled = Path(textworld.make(options)[0])
            compiled.with_suffix(".json").replace(file.with_suffix(".json"))
            compiled.replace(file)  # Last, so that a game that is there is whole.
