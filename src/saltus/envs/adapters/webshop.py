"""WebShop's text environment, from the user's own checkout. It has never been run on the real products."""

import random
import re
import sys
import uuid
from functools import cache
from pathlib import Path
from typing import Any

from saltus.envs.contract import Observation, Outcome, Split
from saltus.errors import SaltusError
from saltus.records import Task

TEST_GOALS = 500
SETUP = "run ./setup.sh -d small in {}, with a Python 3.10 of its own, and set env.python to that Python"
# A first word such as <a> is a switch for debugging, which can crash the server.
_SEARCH = re.compile(r"search\[(?!<[racq]>)[^\[\]]+\]")


class WebShop:
    """Buy the product that an instruction describes. Without `partial_credit`, a near miss earns 0."""

    version = "1"
    own_process = True

    def __init__(
        self,
        root: Path = Path("webshop"),
        human_goals: bool = False,
        validation_goals: int = 1000,
        max_steps: int = 15,
        success_reward: float = 1.0,
        partial_credit: bool = False,
    ) -> None:
        if max_steps < 1 or validation_goals < 0:
            raise SaltusError("env.max_steps should be at least 1, and env.validation_goals at least 0")
        self.server, self.validation_goals = _server(root, human_goals), validation_goals
        self.max_steps, self.success_reward, self.partial_credit = max_steps, success_reward, partial_credit
        self.sessions: list[str] = []

    def tasks(self, split: Split) -> list[Task]:
        goals, held_out = range(len(self.server.goals)), TEST_GOALS + self.validation_goals
        if len(goals) <= held_out:
            raise SaltusError(
                f"all {len(goals)} goals are held out; lower env.validation_goals or add products"
            )
        parts = {
            "test": goals[:TEST_GOALS],
            "validation": goals[TEST_GOALS:held_out],
            "train": goals[held_out:],
        }
        return [Task(str(number)) for number in parts[split]]

    def reset(self, task: Task, seed: int) -> Observation:
        from web_agent_site.envs import WebAgentTextEnv

        self.site = WebAgentTextEnv("text", server=self.server, session_prefix=uuid.uuid4().hex)
        self.sessions.append(self.site.session)  # It opens one when it is made, and another at `reset`.
        page, _ = self.site.reset(session=int(task.id))
        self.sessions.append(self.site.session)
        self.goal, self.steps = self.server.goals[int(task.id)], 0
        self.instruction = self.goal["instruction_text"].strip()
        self.instructions = (
            "You are shopping on a website, with search[WORDS] and click[LABEL]. "
            f"Your task is: {self.instruction}"
        )
        return self._look(page)

    def details(self) -> dict[str, Any]:
        return {"category": self.goal["category"], "instruction": self.instruction}

    def step(self, action: str) -> Outcome:
        self.steps += 1
        command = action.strip().lower()
        valid = bool(_SEARCH.fullmatch(command)) or command in self._clicks()
        page, score, bought, _ = self.site.step(command if valid else "")
        won, out_of_steps = bought and score == 1, not bought and self.steps >= self.max_steps
        reward = self.success_reward * (score if self.partial_credit else won)
        signals = {"score": score} if bought or out_of_steps else {}
        return Outcome(self._look(page), reward, bought, out_of_steps, won, valid, signals)

    def close(self) -> None:
        for session in self.sessions:
            self.server.user_sessions.pop(session, None)

    def _clicks(self) -> list[str]:
        labels = self.site.get_available_actions()["clickables"]
        return [f"click[{label}]" for label in labels if label != "search"]

    def _look(self, page: str) -> Observation:
        # The address holds the query, the page, the product and the options chosen.
        address = self.site.state["url"].replace(self.site.session, "")
        # The search page has nothing to click, and so no choices: a query is free text.
        return Observation(
            page.split(f"{self.instruction} [SEP] ", 1)[-1], self._clicks() or None, state=address
        )


@cache
def _server(root: Path, human_goals: bool) -> Any:
    """Load the products, the goals and the search index, once in each process."""
    if not (root / "web_agent_site").is_dir():
        raise SaltusError(
            f"env.root has no WebShop; run git clone https://github.com/princeton-nlp/WebShop {root}"
        )
    sys.path.insert(0, str(root.resolve()))
    from web_agent_site.utils import DEFAULT_FILE_PATH

    for needed in (Path(DEFAULT_FILE_PATH).resolve(), root / "search_engine/indexes"):
        if not needed.exists():
            raise SaltusError(f"{needed} is missing; {SETUP.format(root)}")
    try:
        from web_agent_site.envs import WebAgentTextEnv
    except ImportError as error:
        raise SaltusError(f"WebShop cannot be imported ({error}); {SETUP.format(root)}") from None
    random.seed(0)  # Prices are drawn before WebShop seeds itself, and would differ between processes.
    return WebAgentTextEnv("text", human_goals=human_goals).server
