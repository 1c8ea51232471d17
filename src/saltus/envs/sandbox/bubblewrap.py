"""A sandbox with full CPython and its standard library, in Linux namespaces."""

import errno
import json
import os
import platform
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from saltus import subprocesses
from saltus.envs.sandbox import guest
from saltus.envs.sandbox.session import NOW, LimitReached, Limits, Result, Session
from saltus.errors import SaltusError

MAX_BYTES = 32 * guest.MAX_DATA
STARTING_TIME = 30.0
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Their numbers on each architecture. A limit on processes does not bind root, so none may be made at all.
FORBIDDEN = {
    **{"clone": (56, 220), "clone3": (435, 435), "fork": (57, None), "vfork": (58, None)},
    **{"socket": (41, 198), "io_uring_setup": (425, 425), "ptrace": (101, 117)},
    **{"process_vm_writev": (311, 271)},
    **{"add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219)},
    # These hold memory that the limit on address space would not count.
    **{"memfd_create": (319, 279), "shmget": (29, 194), "semget": (64, 190), "msgget": (68, 186)},
}
_REFUSED = (
    "RuntimeError: can't start new thread",
    "PermissionError: [Errno 1] Operation not permitted",
    f"ValueError: a value of over {guest.MAX_DATA} items",
)


class Bubblewrap(Session):
    """A session in a `bwrap` process, which dies with the thread that first ran code in it."""

    dialect = "Use only Python's standard library, and no threads or processes."
    is_cpython = True

    @staticmethod
    def check() -> None:
        if fault := _fault():
            raise SaltusError(
                f'bubblewrap cannot be used: {fault}; mend that, or set env.sandbox = "monty", '
                "a subset of Python in which some correct code fails"
            )

    @staticmethod
    def lacks(error: str) -> bool:
        return error.startswith(_REFUSED)

    def _start(self) -> None:
        self._process, self._channel = _launch(list(self.functions), self.limits, self.seed)

    def _stop(self) -> None:
        _end(self._process, self._channel)

    def _run(self, code: str, inputs: dict[str, Any]) -> Result:
        request = ["run", code, guest.pack(inputs)]
        try:
            while True:
                match self._ask(request):
                    case ["call", str(name), packed]:
                        self._count_call()
                        request = self._answer(name, packed)
                    case ["ok", str(output), packed]:
                        return Result("ok", output, guest.unpack(packed))
                    case ["error", str(output), str(error)]:
                        return Result("unsupported" if self.lacks(error) else "error", output, error=error)
                    case ["memory"]:
                        raise self._too_large()
                    case _:
                        raise ValueError
        except TimeoutError:
            raise self._too_slow() from None
        except (OSError, EOFError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
            # The code can write to the socket too, so nonsense on it is the code's failure.
            with suppress(subprocess.TimeoutExpired):
                if self._process.wait(1) == 128 + signal.SIGPROF:
                    raise self._too_slow() from None
            raise LimitReached("the interpreter ended") from None

    def _answer(self, name: str, packed: Any) -> list[Any]:
        try:
            arguments, keywords = guest.unpack(packed)
            return ["answer", guest.pack(self.functions[name](*arguments, **keywords)), None]
        except Exception as error:
            return ["answer", None, guest.describe(error)]

    def _ask(self, request: list[Any]) -> Any:
        self._channel.settimeout(self._time_left())
        self._channel.sendall(json.dumps(request).encode() + b"\n")
        reply = bytearray()
        while not reply.endswith(b"\n"):
            self._channel.settimeout(self._time_left())
            part = self._channel.recv(1 << 16)
            reply += part
            if not part or len(reply) > MAX_BYTES:
                raise EOFError
        return json.loads(reply)


def _launch(names: list[str], limits: Limits, seed: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
    python = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    mounts = [
        str(python),
        *(f"{root}/{lib}" for root in ("", "/usr", sys.base_prefix) for lib in ("lib", "lib64")),
    ]
    settings = [names, limits.seconds, limits.memory_mb << 20, limits.output, seed, NOW]
    channel, guest_end = socket.socketpair()
    with guest_end, tempfile.TemporaryFile() as rules:
        os.pwrite(rules.fileno(), _seccomp(), 0)
        command = [
            *("bwrap", "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
            *("--die-with-parent", "--seccomp", str(rules.fileno()), "--hostname", "sandbox"),
            *("--clearenv", "--setenv", "PYTHONHASHSEED", "0"),
            *("--size", str(limits.scratch_mb << 20), "--tmpfs", "/tmp", "--chdir", "/tmp"),
            *(word for path in dict.fromkeys(mounts) for word in ("--ro-bind-try", path, path)),
            *("--ro-bind", guest.__file__, "/guest.py", "--dev", "/dev"),
            *("--remount-ro", "/dev", "--remount-ro", "/"),
            *(str(python), "-SPB", "/guest.py", json.dumps(settings)),
        ]
        process = subprocess.Popen(
            command,
            stdin=guest_end.fileno(),
            stdout=guest_end.fileno(),
            stderr=guest_end.fileno(),
            pass_fds=[rules.fileno()],
            env={"PATH": os.environ.get("PATH", os.defpath), **subprocesses.mark()},
            start_new_session=True,
        )
    channel.settimeout(STARTING_TIME)
    greeting = b"no answer"
    with suppress(OSError), channel.makefile("rb") as reader:
        greeting = reader.readline()
    if greeting != b'["ready"]\n':
        _end(process, channel)
        raise OSError(f"bwrap did not start Python ({greeting.decode(errors='replace').strip()})")
    return process, channel


def _end(process: subprocess.Popen[bytes], channel: socket.socket) -> None:
    process.kill()  # The namespace, and all in it, dies with its parent.
    process.wait()
    channel.close()


def _seccomp() -> bytes:
    """Build a BPF program that refuses the forbidden system calls, and all those of another architecture."""
    load, if_equal, if_at_least, verdict = 0x20, 0x15, 0x35, 0x06
    allow, refuse = (verdict, 0, 0, 0x7FFF0000), (verdict, 0, 0, 0x50000 | errno.EPERM)
    machine = platform.machine()
    column = list(ARCHITECTURES).index(machine)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, ARCHITECTURES[machine]), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]
    for numbers in FORBIDDEN.values():
        if number := numbers[column]:
            program += [(if_equal, 0, 1, number), refuse]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])


@cache
def _fault() -> str | None:
    if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    if not shutil.which("bwrap"):
        return "bwrap is not installed (apt-get install bubblewrap)"
    try:
        _end(*_launch([], Limits(), 0))
    except OSError as error:
        return f"{error}, and it needs version 0.8 or later and user namespaces"
    return None
