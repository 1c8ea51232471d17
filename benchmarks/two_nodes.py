"""A two-node Ray cluster on loopback, in a network namespace of its own where one can be made.

It lives in a child process, which also starts the commands that are to use it.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from saltus.errors import SaltusError
from saltus.extras import require

ISOLATE = ["unshare", "--net", "--map-root-user"]


class TwoNodes:
    def __enter__(self) -> "TwoNodes":
        try:
            require("ray", "ray")
        except SaltusError as fault:
            raise SystemExit(str(fault)) from None
        try:
            isolated = subprocess.run([*ISOLATE, "true"], capture_output=True).returncode == 0
        except FileNotFoundError:
            isolated = False
        command = [*ISOLATE * isolated, sys.executable, __file__, str(isolated)]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.address = self.ask("address")
        return self

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of `_Inside`."""
        print(json.dumps([method, *arguments], default=str), file=self._child.stdin, flush=True)
        return json.loads(self._child.stdout.readline())

    def __exit__(self, *error: object) -> None:
        self._child.communicate()


class _Inside:
    def __init__(self, home: Path) -> None:
        from saltus.train.cluster.starting import private_settings

        os.environ.update(private_settings(home), RAY_TMPDIR=str(home), RAY_AUTH_MODE="disabled")
        os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        from ray.cluster_utils import Cluster

        self.cluster, self.commands = Cluster(), {}
        self.cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=2**28)
        self.add_node()
        self.cluster.connect()

    def address(self) -> str:
        return self.cluster.address

    def add_node(self) -> None:
        self.second = self.cluster.add_node(num_cpus=1, object_store_memory=2**28)

    def kill_node(self) -> None:
        self.cluster.remove_node(self.second, allow_graceful=False)

    def actors(self) -> list[dict[str, Any]]:
        import ray

        return [
            {
                "kind": actor["ActorClassName"],
                "pid": actor["Pid"],
                "second": actor["Address"]["NodeID"] == self.second.node_id,
            }
            for actor in ray._private.state.actors().values()
            if actor["State"] == "ALIVE"
        ]

    def start(self, log: str, arguments: list[str]) -> int:
        """Run Python with these arguments, and give the process's id."""
        with Path(log).open("w") as file:
            child = subprocess.Popen(
                [sys.executable, *arguments], stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self.commands[child.pid] = child
        return child.pid

    def status(self, pid: int) -> int | None:
        return self.commands[pid].poll()

    def close(self) -> None:
        import ray

        for child in self.commands.values():
            if child.poll() is None:
                for process in [*psutil.Process(child.pid).children(recursive=True), child]:
                    process.kill()
        ray.shutdown()
        self.cluster.shutdown()


def _main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints too.
    if sys.argv[1] == "True":
        os.environ["HF_HUB_OFFLINE"] = "1"
        with socket.socket() as any_socket:  # SIOCSIFFLAGS, to bring loopback up.
            fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        inside = _Inside(Path(home))
        try:
            for method, *arguments in map(json.loads, sys.stdin):
                print(json.dumps(getattr(inside, method)(*arguments)), file=answers, flush=True)
        finally:
            inside.close()


if __name__ == "__main__":
    _main()
