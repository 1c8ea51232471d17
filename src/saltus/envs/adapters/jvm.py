"""A Java program that is spoken to through Py4J.

The packages' own launchers open a port that any local user may run code through, and keep a thread that
delays exit. This one asks for a token, and starts a JVM that cannot outlive the run.
"""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path
from typing import Any

from saltus.errors import SaltusError

# Games are small and short-lived: one collector thread, and only the quick compiler.
LIGHT = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xms32m", "-XX:-UsePerfData")

_running: dict[str, tuple["subprocess.Popen[bytes]", Any]] = {}
_starting = threading.Lock()


def gateway(jar: str) -> Any:
    """Return this process's JVM for `jar`, starting a new one if it has died."""
    with _starting:
        if jar not in _running or _running[jar][0].poll() is not None:
            _running[jar] = _start(jar)
        return _running[jar][1]


def release(java_object: Any) -> None:
    """Let the JVM collect one of its objects."""
    java_object._detach()


def strings(java_list: Any) -> list[str]:
    """Copy a Java list of strings, and release it."""
    items = [str(java_list.get(i)) for i in range(java_list.size())]
    release(java_list)
    return items


def numbers(java_list: Any) -> list[int]:
    """Copy a Java list of integers in one call, and release it."""
    items = json.loads(java_list.toString())
    release(java_list)
    return items


def _start(jar: str) -> tuple["subprocess.Popen[bytes]", Any]:
    from py4j.java_gateway import GatewayParameters, JavaGateway, find_jar_path

    from saltus import subprocesses

    home = os.environ.get("JAVA_HOME")
    if not (java := shutil.which("java", path=home and str(Path(home, "bin")))):
        raise SaltusError(
            "this environment needs Java; install a runtime, and put it on PATH or in JAVA_HOME"
        )
    program = ["-classpath", os.pathsep.join([find_jar_path(), jar]), "py4j.GatewayServer"]
    child = subprocess.Popen(
        [java, *LIGHT, *program, "--die-on-broken-pipe", "--enable-auth", "0"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=Path(jar).parent,  # Games read their data from beside the jar.
        env=os.environ | subprocesses.mark(),
        start_new_session=True,
    )
    assert child.stdout
    port, token = (child.stdout.readline().decode().strip() for _ in range(2))
    if not port.isdigit():
        child.kill()
        raise SaltusError(f"{java} did not start {Path(jar).name}; check that `java -version` works")
    threading.Thread(target=_drain, args=[child.stdout], daemon=True).start()
    # Finalizers would call a JVM that has been killed, and log a traceback each. See `release`.
    parameters = GatewayParameters(port=int(port), auth_token=token, enable_memory_management=False)
    return child, JavaGateway(gateway_parameters=parameters)


def _drain(output: Any) -> None:
    """Discard the JVM's output, since a full pipe would block it at its next print."""
    while os.read(output.fileno(), 2**16):
        pass
