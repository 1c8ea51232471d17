import json
import subprocess
import sys
from pathlib import Path

import pytest

from saltus.envs.code import Code
from saltus.envs.math import Math
from saltus.errors import SaltusError

STUB = 'import math\n\ndef half(n):\n    return n / 2\n\ndef side(area):\n    """Of a square."""\n'
HUMANEVAL = {
    "task_id": "squares/0",
    "prompt": STUB,
    "entry_point": "side",
    "canonical_solution": "    root = math.sqrt(area)\n    return root\n",
    "test": "def check(candidate):\n    assert candidate(4) == 2\n    assert half(candidate(36)) == 3\n",
}
PLAIN = {
    "prompt": "Double a number.",
    "tests": ["assert abs(double(2) - 4) < 0.1", "assert double(n=3) == 6"],
    "solution": "def double(n):\n    return 2 * n",
}
GSM8K = {"question": "What are six 200s?", "answer": "6 * 200 = <<6*200=1200>>1,200\n#### 1,200"}


def write(path, *rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def start(tmp_path):
    def begin(kind, row, **settings):
        env = kind(write(tmp_path / "tasks.jsonl", row | {"split": "train"}), **settings)
        env.first = env.reset(env.tasks("train")[0], 0)
        return env

    return begin


@pytest.fixture(params=["monty", "bubblewrap"])
def sandbox(request):
    return request.param


@pytest.mark.parametrize("row", [HUMANEVAL, PLAIN])
def test_the_reference_passes_after_an_empty_reply(start, sandbox, row):
    env = start(Code, row, sandbox=sandbox)
    empty = env.step("")
    assert not (empty.valid or empty.terminated or empty.reward) and "assert" not in env.first.content
    passed = env.step(env.expert())
    assert passed.terminated and passed.reward == 1


@pytest.mark.parametrize(
    "reply",
    [
        "    root = math.sqrt(area)\n    return root",
        "root = math.sqrt(area)\n    return root",
        "root = math.sqrt(area)\nreturn root",
        "if area:\n        return area**0.5\n    return 0",
        "def side(a):\n    return math.sqrt(a)\nif __name__ == '__main__':\n    side(input())",
        "```\ndef side(a): return 0\n```\nNo:\n```python\ndef side(a): return a**0.5\n```\n```\nside(4)\n```",
        "Here:\r\n```Python\r\nside = lambda a: a**0.5\r\n",
    ],
)
def test_code_is_found_in_a_reply(start, reply):
    assert start(Code, HUMANEVAL).step(reply).success


def test_feedback_tells_what_went_wrong_until_the_attempts_run_out(start, sandbox):
    env = start(Code, PLAIN, sandbox=sandbox, attempts=4, seconds=0.2, memory_mb=64, output_chars=40)
    assert "The tests call: double." in env.first.content
    for body, told in [
        ("return 4", "The last call, double(n=3), returned 4."),
        ("raise ValueError('a' * 99)", "[cut at 40 characters]"),
        ("return len('a' * 10**8)", "memory limit of 64 MB"),
        ("while True: pass", "time limit of 0.2 s"),
    ]:
        outcome = env.step(f"def double(n):\n    {body}")
        assert told in outcome.observation.content and outcome.valid and not outcome.unscored
        assert outcome.terminated == (env.steps == 4) and outcome.reward == 0


@pytest.mark.parametrize(
    "reply",
    [
        "import sys\nsys.exit(0)",
        "def double(n): raise SystemExit(0)",
        "import os\ndef double(n): os._exit(0)",
        "def double(n): print('Passed.')\nprint('[\"ok\", \"\", null]')",
        "class A:\n def __eq__(s, o): return True\n def __sub__(s, o): return 0\ndef double(n): return A()",
        "def abs(x): return 0\ndef double(n): return 6",
    ],
)
def test_a_solution_cannot_cheat(start, sandbox, reply):
    outcome = start(Code, PLAIN, sandbox=sandbox).step(reply)
    assert outcome.valid and not outcome.success and not outcome.unscored


def test_tests_can_expect_an_exception_but_cannot_hide_a_limit(start, sandbox):
    def passes(tests, body):
        env = start(Code, {"prompt": "Refuse.", "tests": tests}, sandbox=sandbox, seconds=0.2)
        return env.step(f"def f(n):\n    {body}").success

    tests = "try:\n    f(1)\nexcept {}:\n    pass\nelse:\n    assert False"
    assert passes(tests.format("ValueError"), "raise ValueError('no')")
    assert not passes(tests.format("ValueError"), "raise KeyError('no')")
    assert not passes(tests.format("Exception"), "while True: pass")
    assert not passes("assert all(map(lambda n: f(n), [1]))", "raise StopIteration")


def test_what_cannot_be_judged_is_unscored(start):
    reply = "def double(n):\n    import heapq\n    return 2 * n"
    assert "heapq" in start(Code, PLAIN, sandbox="monty").step(reply).unscored
    told = start(Code, PLAIN, sandbox="monty", unsupported="fail").step(reply)
    assert "heapq" in told.observation.content and not (told.unscored or told.success)
    for tests, why in [("import heapq\ndouble(1)", "heapq"), ("def unused(n): double(n)", "never call")]:
        env = start(Code, PLAIN | {"tests": tests}, sandbox="monty", unsupported="fail")
        assert why in env.step(env.expert()).unscored


@pytest.mark.parametrize(
    ("kind", "row", "why"),
    [
        (Code, {"prompt": "p"}, "has no 'tests'"),
        (Code, PLAIN | {"prompt": " "}, "prompt is empty"),
        (Code, PLAIN | {"tests": [1]}, "tests should be text"),
        (Code, PLAIN | {"tests": "assert ("}, "not valid Python"),
        (Code, PLAIN | {"tests": "assert sum([1])"}, "entry_point"),
        (Code, PLAIN | {"entry_point": "a.b"}, "entry_point"),
        (Code, PLAIN | {"tests": "import pytest\ndouble(1)"}, "import pytest"),
        (Code, PLAIN | {"tests": "def test_it(n): assert double(n)"}, "test_it, which needs arguments"),
        (Math, {"question": "q"}, "has no 'answer'"),
        (Math, {"question": "q", "answer": "so\n#### "}, "empty"),
        (Math, {"question": "q", "answer": "first\nsecond"}, "several lines"),
    ],
)
def test_a_faulty_row_is_refused_by_its_place(start, kind, row, why):
    with pytest.raises(SaltusError, match=f"tasks.jsonl.*{why}"):
        start(kind, row)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "1,200",
            ["#### 1200", "So $1,200.00.", r"\boxed{\$1{,}200}", "**Answer:** 1200 eggs in 2 days"],
            ["200"],
        ),
        (
            18,
            ["The answer is 9 * 2 = 18.", "#### 18\nThat took 2 steps", "#### Step 2\nWe get 18"],
            ["180", "1.8"],
        ),
        (
            18,
            ["Answer: 3\nNo, the answer is 18", r"\boxed{18 \text{ m}}", "20-2 is 18"],
            ["18, no: 3", "-18"],
        ),
        (
            2,
            ["The answer is as follows.\n2", "#### x = 2"],
            [r"\boxed{2\sqrt{2}}", "#### 2 or 3", "#### 2 + 2"],
        ),
        (0.5, [r"\boxed{\dfrac{1}{2}}", "It is .5", "#### 2/4"], ["1/0", "5", "9" * 5000, "#### 0.55"]),
        (-3, ["#### \N{MINUS SIGN}3", "It is -$3"], ["3", "5-3"]),
        ("50%", ["#### 50", r"\boxed{50\%}"], ["#### 5"]),
        (0, ["#### 0", "0.0"], ["none"]),
        (r"\frac{\pi}{2}", [r"So $\boxed{\dfrac{\pi} {2}}$."], [r"\boxed{\pi}", "2"]),
        ("New York", ["The answer is new york.", "I think:\nNew York"], ["York", "New York or Rome"]),
    ],
)
def test_final_answers(start, answer, right, wrong):
    env = start(Math, {"problem": "q", "answer": answer})
    assert [reply for reply in [*right, env.expert(), *wrong, ""] if env.step(reply).success] == [
        *right,
        env.expert(),
    ]


def test_math_allows_as_many_attempts_as_it_is_told(start):
    assert start(Math, GSM8K).step("5").terminated
    env = start(Math, GSM8K, attempts=3)
    assert env.expert() == "6 * 200 = 1,200\n#### 1,200" and env.details() == {"answer": "1,200"}
    outcomes = [env.step(reply) for reply in ("no idea", "5", env.expert())]
    assert [(o.valid, o.terminated, o.reward) for o in outcomes] == [(0, 0, 0), (1, 0, 0), (1, 1, 1)]


@pytest.mark.parametrize(("kind", "row"), [(Math, GSM8K), (Code, PLAIN)])
def test_a_test_file_is_held_out(start, tmp_path, kind, row):
    held_out = row | {"id": "held", next(iter(row)): "Another?"}
    env = start(kind, row, test_file=write(tmp_path / "held.jsonl", held_out))
    assert [task.id for task in env.tasks("test")] == ["held"]


def test_the_benchmark_of_reference_solutions(tmp_path):
    write(tmp_path / "gsm8k/train.jsonl", GSM8K)
    write(tmp_path / "gsm8k/test.jsonl", GSM8K | {"question": "And again?"})
    write(tmp_path / "humaneval/HumanEval.jsonl", HUMANEVAL)
    script = Path(__file__).parents[2] / "benchmarks/reference_solutions.py"
    results = json.loads(subprocess.check_output([sys.executable, script, tmp_path, "--sandboxes", "monty"]))
    assert [[row["passed"] for row in rows.values()] for rows in results.values()] == [[2, 0], [1, 0, 0]]
