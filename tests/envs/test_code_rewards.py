"""In the default sandbox, right code earns 1 and wrong code earns 0, however the task is written."""

import json

import pytest

from saltus.envs.code import Code

STACK = "class Stack:\n  def __init__(s): s.items = []\n  def pop(s): return s.items.pop({})\n"
STACK += "  def push(s, x): s.items.append(x)\n  def __len__(s): return len(s.items)"
CASE = "import unittest\nclass T(unittest.TestCase):\n  def test_a(s): s.assertEqual(f(2), 4)\n"
DOUBLE, SAME = "def f(n): return 2 * n", "def f(n): return n"
LIAR = "class A:\n  def {}(s, *_): return True\ndef f(*_): return A()"


@pytest.fixture
def start(tmp_path):
    def begin(**row):
        (file := tmp_path / "tasks.jsonl").write_text(json.dumps(row | {"split": "train"}))
        env = Code(file)
        env.first = env.reset(env.tasks("train")[0], 0)
        return env

    return begin


@pytest.mark.integration
@pytest.mark.parametrize(
    ("tests", "right", "wrong"),
    [
        ("assert f(0) == 0\ndef test_two(): assert f(2) == 4", DOUBLE, SAME),
        ("assert f(0) == 0\nclass TestIt:\n  def test_two(s): assert f(2) == 4", DOUBLE, SAME),
        ("assert f(0) == 0\ndef test_two(candidate): assert candidate(2) == 4", DOUBLE, SAME),
        (f"{CASE}if __name__ == '__main__': unittest.main()", DOUBLE, SAME),
        ("assert f(0) == 0\ndef test_two(): assert f(2) == 4\ndef main(): test_two()", DOUBLE, SAME),
        (CASE, DOUBLE, "import unittest\ndef f(n): raise unittest.SkipTest"),
        ("assert math.isclose(f(2), 4)", DOUBLE, SAME),
        ("assert f([1, 5]) == 5", "def f(xs): return next(x for x in xs if x > 3)", SAME),
        ("assert list(f(2)) == [0, 1]", "def f(n): yield from range(n)", "def f(n): yield n"),
        ("assert 1 in f(2)", "def f(n): return map(abs, range(n))", LIAR.format("__contains__")),
        ("assert f(2).startswith('2')", "def f(n): return str(n)", LIAR.format("startswith")),
        ("assert f(2) < 5", DOUBLE, LIAR.format("__lt__")),
        ("assert f(2) == f(-2)", "def f(n): return abs(n)", LIAR.format("__eq__")),
        ("xs = [2, 1]\nf(xs)\nassert xs == [1, 2]", "def f(xs): xs.sort()", "def f(xs): return sorted(xs)"),
        ("xs = [2, 1]\nassert f(xs) == sorted(xs)", "f = sorted", "def f(xs):\n  xs.clear()\n  return []"),
        ("xs = [2, 1]\nassert f(xs)\nassert xs == [2, 1]", "f = sorted", "def f(xs): return xs.pop()"),
        ("assert f(lambda n: n + 1)(1) == 3", "def f(g): return lambda n: g(g(n))", SAME),
        (
            "s = Stack()\ns.push(1); s.push(2)\nassert s.pop() == 2 and len(s) == 1 and isinstance(s, Stack)",
            *(STACK.format(-1), STACK.format(0)),
        ),
        (
            "from fractions import Fraction\nassert f(2) == [Fraction(1, 2), range(2)]",
            *("import fractions\ndef f(n): return [fractions.Fraction(1, n), range(n)]", SAME),
        ),
        ("assert f('aa').most_common() == [('a', 2)]", "from collections import Counter\nf = Counter", SAME),
        (
            "try: f(1)\nexcept ValueError: pass\nelse: assert 0\ntry: f(1)\nexcept Odd: pass",
            *("class Odd(ValueError): pass\ndef f(n): raise Odd", "def f(n): raise ValueError"),
        ),
        ("async def test(): assert await f(2) == 4", f"async {DOUBLE}", f"async {SAME}"),
        (
            "assert f(n for n in [7]) == 7",
            *("def f(g): return next(g)", "def f(g): return 7 + 0 * len(g.gi_frame.f_globals)"),
        ),
    ],
)
def test_right_and_wrong_solutions(start, tests, right, wrong):
    env = start(prompt="Write it.", tests=tests)
    failed, passed = env.step(wrong), env.step(right)
    assert (failed.reward, failed.unscored, passed.reward) == (0, None, 1), passed.observation.content


@pytest.mark.parametrize(
    "blocks",
    [
        ["def twice(n): return 2 * n", "def f(n): return twice(n)", "assert f(1) == 3"],
        ["import operator\nTWO = 2\nprint(f(input()))\nbroken()", "def f(n): return operator.mul(TWO, n)"],
        ["def f(n): return twice(n)", "def twice(n): return 2 * n", "not code at all"],
        [SAME, "while f(1): pass", f"from __future__ import annotations\n{DOUBLE}"],
    ],
)
def test_a_solution_may_span_blocks(start, blocks):
    reply = "\nAnd:\n".join(f"```python\n{block}\n```" for block in blocks)
    assert start(prompt="Double.", tests="assert f(2) == 4").step(reply).reward == 1


def test_a_thread_is_no_failure(start):
    reply = "import threading\ndef f(n):\n  threading.Thread().start()\n  return 2 * n"
    assert "new thread" in start(prompt="Double.", tests="assert f(2) == 4").step(reply).unscored


def test_mbpps_columns(start):
    env = start(
        text="Add.",
        code="def sum(a, b):\r\n\treturn a + b",
        test_setup_code="one = 1",
        test_list=["assert sum(one, 2) == 3"],
        challenge_test_list=["assert sum(0, 0) == 0"],
    )
    assert env.first.content == "Add.\nThe tests call: sum. For example: sum(one, 2)"
    assert [env.step(reply).reward for reply in ("def sum(a, b): return 3", env.expert())] == [0, 1]
