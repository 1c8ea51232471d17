"""A run's tests and validations, and their records."""

import json

from saltus import files, logs
from saltus.records import Episode
from saltus.rollout import Arena, Tally
from saltus.train.checkpoints import State
from saltus.train.display import Display
from saltus.train.folder import RunFolder
from saltus.train.held_out import idle_success, play_held_out, score
from saltus.train.settings import EvalSettings
from saltus.train.tasks import Tasks


class Examiner:
    """Validation tasks pick the best checkpoint. Test tasks decide nothing, and are only reported."""

    def __init__(
        self, arena: Arena, tasks: Tasks, settings: EvalSettings, folder: RunFolder, display: Display
    ) -> None:
        self.arena, self.tasks, self.settings, self.folder, self.display = (
            arena,
            tasks,
            settings,
            folder,
            display,
        )
        self.test_tasks = tasks.held_out("test", settings.tasks)
        self.validation_tasks = (
            tasks.held_out("validation", settings.validation_tasks) if settings.every else []
        )

    def play_test(self) -> list[Episode]:
        self.display.doing("test")
        return play_held_out(self.arena, self.test_tasks, self.settings)

    def record_test(self, name: str, episodes: list[Episode], state: State) -> None:
        listed = {"test": self.test_tasks, "validation": self.validation_tasks}
        files.write_json(
            self.folder.held_out / "tasks.json", {split: [t.id for t in listed[split]] for split in listed}
        )
        logs.write(self.folder.held_out / f"{name}.jsonl", episodes)
        first = state.tests.get("before")
        idle = first.doing_nothing if first else idle_success(self.arena, self.tasks, self.test_tasks)
        state.tests[name] = score(episodes, self.settings, idle)
        self.display.say(f"Test success ({name}): {state.tests[name]}")

    def validation_due(self, state: State, stage_start: int) -> bool:
        done = state.update - stage_start
        return (
            bool(self.validation_tasks and done and done % self.settings.every == 0)
            and state.update not in state.validations
        )

    def validate(self, state: State) -> Tally:
        self.display.doing("validation")
        result = score(play_held_out(self.arena, self.validation_tasks, self.settings), self.settings)
        state.validations[state.update] = result
        rows = [
            json.dumps({"update": update, **past.metrics()}) + "\n"
            for update, past in state.validations.items()
        ]
        files.write_text(self.folder.held_out / "validation.jsonl", "".join(rows))
        self.display.say(f"Validation success: {result}")
        return result
