"""`check-env` on tools that fail, which a toolbox turns into observations."""

import pytest

from saltus.audit import check_env
from saltus.envs import Toolbox


class Shop:
    def __init__(self, works: str = "", has_expert: bool = True):
        self.works, self.turns = works, 0
        self.expert = (
            (lambda: ['price({"item": "tea"})', "count({})", "3"][min(self.turns, 2)]) if has_expert else None
        )

    def reset(self, task, seed):
        def price(item: str) -> int:
            return {"tea": 3}[item] if "price" in self.works else self.prices[item]

        def count() -> int:
            return 1 if "count" in self.works else self.stock

        self.tools = Toolbox(price) if self.works == "price alone" else Toolbox(price, count)
        return self.tools.show("How much is tea?")

    async def step(self, action):
        self.turns += 1
        return await self.tools.run(action) or ("Bye.", float(action == "3"), True)


@pytest.mark.parametrize(
    ("works", "has_expert", "level"),
    [
        *(("", True, "fault"), ("price", True, "advice"), ("price count", True, "ok")),
        *(("", False, "fault"), ("price alone", False, "advice")),
    ],
)
def test_it_is_a_fault_if_every_tool_call_fails(works, has_expert, level):
    checkup = check_env(f"{__name__}:Shop", {"works": works, "has_expert": has_expert}, tasks=2, attempts=2)
    assert [finding.level for finding in checkup.findings if finding.check == "tools"] == [level]
    assert ("AttributeError" in str(checkup.faults)) == (level == "fault")
