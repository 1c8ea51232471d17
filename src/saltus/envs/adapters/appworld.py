"""AppWorld, in a Python of its own. No real task has ever been run."""

import importlib.util
import json
import os
import re
import resource
import shutil
import sys
import textwrap
import uuid
from pathlib import Path
from typing import Any

from saltus.envs.adapters.games import at_least_one, in_own_process
from saltus.envs.common import cut
from saltus.envs.contract import Observation, Outcome, Split
from saltus.errors import SaltusError
from saltus.records import Task

DATASETS: dict[Split, tuple[str, ...]] = {
    "train": ("train",),
    "validation": ("dev",),
    "test": ("test_normal", "test_challenge"),
}
INSTRUCTIONS = """\
You work for {first_name} {last_name} (email {email}, phone {phone_number}) by using their apps from Python.
Reply with one block of code at a time. Variables are kept, and you see only what you print.
- apis.api_docs.show_app_descriptions() lists the apps.
- apis.api_docs.show_api_descriptions(app_name=...) lists the functions of one.
- apis.api_docs.show_api_doc(app_name=..., api_name=...) describes a function.
- apis.supervisor.show_account_passwords() gives the passwords.
- apis.supervisor.complete_task() ends the task. If it asks a question, pass answer=...
Task: {instruction}"""
FAILURES = ("Execution failed.", "No code available")
MEMORY = 8 * 2**30

_FENCED = re.compile(
    r"```(?:python3?|py)?[ \t]*\r?\n(.*?)(?:```[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE | re.I
)
_HARMLESS = re.compile(r"PATH|HOME|LANG|LC_\w+|TZ|TMPDIR|APPWORLD_(ROOT|CACHE)|SALTUS_OWNER")


class AppWorld:
    """Everyday tasks, solved by writing Python against apps' APIs. The reward is 1 if every test passes."""

    version = "1"
    own_process = True
    imports = ("appworld",)
    idle_action = "apis.supervisor.complete_task()"

    def __init__(
        self,
        root: Path = Path("appworld-data"),
        allow_unsandboxed: bool = False,
        max_steps: int = 40,
        output_chars: int = 8000,
    ) -> None:
        at_least_one(max_steps=max_steps, output_chars=output_chars)
        if importlib.util.find_spec("appworld") is None:
            raise SaltusError(
                "this needs appworld; run pip install appworld in a new virtual environment, "
                "and set env.python to its Python"
            )
        if not (root / "data/tasks").is_dir():
            raise SaltusError(
                f"env.root has no AppWorld data; run appworld install && appworld download data --root {root}"
                " (the download first deletes any folder called data there)"
            )
        _confine(allow_unsandboxed)
        self.root, self.max_steps, self.output_chars = root.resolve(), max_steps, output_chars
        os.environ["APPWORLD_ROOT"] = str(self.root)
        self.world: Any = None

    def tasks(self, split: Split) -> list[Task]:
        from appworld import load_task_ids

        def task(name: str, dataset: str) -> Task:
            instruction = json.loads((self.root / "data/tasks" / name / "specs.json").read_bytes())[
                "instruction"
            ]
            return Task(
                name, {"split": dataset, "scenario": name.partition("_")[0], "instruction": instruction}
            )

        return [task(name, dataset) for dataset in DATASETS[split] for name in load_task_ids(dataset)]

    def reset(self, task: Task, seed: int) -> Observation:
        import appworld

        self.close()
        # AppWorld keeps an episode's databases under this name, and a group plays one task at once.
        self.world = appworld.AppWorld(task.id, experiment_name=f"saltus-{uuid.uuid4().hex}")
        self.task, self.steps = task, 0
        self.instructions = INSTRUCTIONS.format(
            **self.world.task.supervisor, instruction=task.data["instruction"]
        )
        return Observation("Begin.")

    def details(self) -> dict[str, Any]:
        return dict(self.task.data)

    def prepare(self, code: str) -> None:
        """Run definitions, at no cost in steps."""
        output = self.world.execute(code) if code.strip() else ""
        if output.startswith(FAILURES):
            raise ValueError(f"the code to prepare failed: {output}")

    def peek(self, expression: str) -> str:
        return self.world.execute(f"print({expression})")

    def step(self, action: str) -> Outcome:
        self.steps += 1
        code = "\n".join(map(textwrap.dedent, _FENCED.findall(action) or [action]))
        output: str = self.world.execute(code)
        signals = {"ran": float(not output.startswith(FAILURES))}
        valid = not output.startswith(("Execution failed. Traceback:\nSyntax error", "No code available"))
        completed, won = self.world.task_completed(), False
        out_of_steps = not completed and self.steps >= self.max_steps
        if completed or out_of_steps:
            tests = self.world.evaluate()
            won, signals["tests_passed"] = tests.success, tests.pass_count / tests.num_tests
        return Outcome(
            cut(output, self.output_chars), float(won), completed, out_of_steps, won, valid, signals
        )

    def close(self) -> None:
        world, self.world = self.world, None
        if world:
            world.close()
            shutil.rmtree(world.base_output_directory, ignore_errors=True)


def _confine(allowed: bool) -> None:
    """Limit the harm of code that AppWorld runs in this very process. This is not a sandbox."""
    if not in_own_process():
        raise SaltusError("AppWorld would run the model's code in the trainer's process; set env.python")
    if not allowed:
        raise SaltusError(
            "AppWorld runs the model's code with no sandbox, where it can read your files; "
            "use a container or an account with nothing to lose, and set env.allow_unsandboxed=true"
        )
    for name in [name for name in os.environ if not _HARMLESS.fullmatch(name)]:
        del os.environ[name]  # Or a key could be printed into the logs.
    if sys.platform == "linux":
        present = set(resource.getrlimit(resource.RLIMIT_DATA)) - {resource.RLIM_INFINITY}
        limit = min({MEMORY, *present})
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
