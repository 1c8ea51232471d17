import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from saltus.envs.sandbox import SANDBOXES, Limits, Result, bubblewrap
from saltus.errors import SaltusError

Monty, Bubblewrap = SANDBOXES["monty"], SANDBOXES["bubblewrap"]


@pytest.fixture(params=["monty", pytest.param("bubblewrap", marks=pytest.mark.slow)])
def kind(request):
    return SANDBOXES[request.param]


def once(kind, code, **limits):
    with kind({"echo": lambda value: value}, Limits(**limits)) as session:
        return session.run(code)


def test_variables_last_through_errors_and_are_not_shared(kind):
    with kind() as session:
        assert session.run("x = y + 1\nprint(x)", {"y": 1}) == Result("ok", "2\n")
        assert session.run("print(0)\n[][x]") == Result(
            "error", "0\n", None, "IndexError: list index out of range"
        )
        assert session.run("x =").error.startswith("SyntaxError")
        assert session.run("x").value == 2
    assert once(kind, "x").error.startswith("NameError")


def test_host_functions_take_keywords_and_raise(kind):
    with kind({"divide": lambda a, by: a / by}) as session:
        session.run("alias = divide")
        assert session.run("alias(6, by=3)").value == 2
        assert session.run("try:\n  divide(1, 0)\nexcept ZeroDivisionError:\n  print('no')").output == "no\n"
        assert session.run("sum(divide(1, 1) for _ in range(1500))").value == 1500


def test_plain_data_crosses_as_it_is_and_nothing_else_does(kind):
    value = {(1, 2): [None, True, 1.5, 2**99, "é", b"a", 2j], 3: ({1}, frozenset({2}), ["int", "1"])}
    assert repr(once(kind, f"echo({value!r})").value) == repr(value)
    for code in "A()", "echo([A()])":
        assert "only plain data" in once(kind, f"class A: pass\n{code}").error
    assert "cannot leave" in once(kind, "['a' * 1000] * 2000").error


@pytest.mark.parametrize(
    ("code", "limits", "why"),
    [
        ("while True: pass", {"seconds": 0.1}, "time limit"),
        ("while True: print('a' * 999)", {"seconds": 0.1}, "time limit"),
        ("while True:\n  try: echo(1)\n  except BaseException: pass", {"seconds": 0.1}, "time limit"),
        ("for _ in range(11): echo(1)", {"calls": 10}, "10 calls"),
        ("x = 'a' * 10**8", {"memory_mb": 64}, "memory limit"),
    ],
)
def test_a_limit_stops_the_code_and_the_session_starts_afresh(kind, code, limits, why):
    with kind({"echo": str}, Limits(**limits)) as session:
        result = session.run(f"kept = 1\n{code}")
        assert result.status == "limit" and why in result.error
        assert session.run("kept").error.startswith("NameError")


def test_long_output_is_cut_visibly(kind):
    assert (
        once(kind, "for _ in range(99): print('abcd')", output=6).output == "abcd\na\n[cut at 6 characters]"
    )


def test_the_clock_and_random_numbers_are_pinned(kind):
    def draw(seed):
        with kind(seed=seed) as session:
            return session.run("import random, time\ntime.sleep(99)\ntime.time(), random.random()").value

    assert draw(1) == draw(1) != draw(2) and draw(1)[0] == 1_735_689_600


def test_host_files_variables_and_ports_are_out_of_reach(kind, tmp_path, monkeypatch):
    (mine := tmp_path / "mine").write_text("private")
    monkeypatch.setenv("MINE", "private")
    assert once(kind, f"open({str(mine)!r}).read()").status == "error"
    assert (
        once(kind, f"open({str(mine)!r}, 'w').write('x')").status == "error" and mine.read_text() == "private"
    )
    assert once(kind, "import os\nos.getenv('MINE')").value is None
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert (
            once(kind, f"import socket\nx = socket.create_connection({server.getsockname()})").status != "ok"
        )


@pytest.mark.parametrize(
    "code",
    [
        *("import heapq", "def f(): yield", "x = 1\ndel x", "class E(Exception): pass", "callable(1)"),
        *(
            "str.lower('A')",
            "'a'.maketrans('a', 'b')",
            "import sys\nsys.gettrace()",
            "from sys import gettrace",
        ),
    ],
)
def test_what_monty_lacks_is_told_apart(code):
    exec(code, {})
    assert once(Monty, code).status == "unsupported"


@pytest.mark.parametrize(
    "code",
    [
        *("import nowhere", "nothing", "'a'.push(1)", "import math\nmath.nope", "from math import nope"),
        *("raise NotImplementedError('later')", "exit()", "import sys\nsys.exit()", "def f(): f()\nf()"),
    ],
)
def test_what_fails_in_any_python_is_the_codes_error(kind, code):
    assert once(kind, code).status == "error"


@pytest.mark.slow
def test_bubblewrap_bounds_processes_scratch_and_waiting():
    assert once(Bubblewrap, "import heapq, fractions\nopen('a', 'w').write('abc')").value == 3
    assert once(Bubblewrap, "import os\nos.listdir()").value == []
    assert "No space" in once(Bubblewrap, "open('a', 'w').write('a' * 2**21)", scratch_mb=1).error
    for path in "/a", "/dev/shm/a", "/usr/lib/a":
        assert "Read-only" in once(Bubblewrap, f"open({path!r}, 'w')").error
    assert "PermissionError" in once(Bubblewrap, "import os\nos.fork()").error
    assert "new thread" in once(Bubblewrap, "import threading\nthreading.Thread().start()").error
    assert "time limit" in once(Bubblewrap, "import signal\nsignal.pause()", seconds=0.1).error
    for code in "os._exit(0)", "os.write(4, b'nonsense\\n')":
        assert once(Bubblewrap, f"import os\n{code}").error == "Stopped: the interpreter ended."


def test_without_a_sandbox_it_refuses(monkeypatch, tmp_path):
    Monty.check.cache_clear()
    monkeypatch.setattr(bubblewrap, "_fault", bubblewrap._fault.__wrapped__)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SaltusError, match=r"\[sandbox\]"):
        Monty()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SaltusError, match="apt-get install bubblewrap"):
        Bubblewrap()
    (fake := tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2")
    fake.chmod(0o755)
    with pytest.raises(SaltusError, match="no namespaces"):
        Bubblewrap()


@pytest.mark.slow
@pytest.mark.parametrize("name", SANDBOXES)
def test_no_interpreter_outlives_a_killed_owner(name):
    script = (
        f"from saltus.envs.sandbox import SANDBOXES\nsession = SANDBOXES[{name!r}]"
        "({'say': lambda: print(flush=True)})\nsession.run('say()\\nwhile True: pass')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=os.environ) as owner:
        owner.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    _, left = psutil.wait_procs(family, timeout=30)
    assert family and all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs/environments.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], {})
