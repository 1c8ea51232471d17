"""Joining a Ray cluster, or starting one that talks to nobody."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from saltus.errors import SaltusError, describe
from saltus.extras import require

LOOPBACK = "127.0.0.1"


def private_settings(home: Path) -> dict[str, str]:
    """The variables under which Ray stays on loopback. Opting out of its statistics is not enough."""
    # Without this file in its home, Ray asks cloud metadata services where it is, opted out or not.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": os.environ.get("HF_HOME") or str(cache / "huggingface"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it finds its address by a route to a public server.
    }


@contextmanager
def connected(address: str | None) -> Iterator[str | None]:
    """Gives the user's home folder if the instance is ours, for its workers to go back to."""
    require("ray", "ray")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="saltus-ray-")))
        with _variables({} if address else private_settings(home)):
            import ray

            if is_ours := not ray.is_initialized():
                _init(address)
                stack.callback(ray.shutdown)
        yield str(Path.home()) if is_ours and not address else None


def _init(address: str | None) -> None:
    import ray

    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
        else:
            ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # It may have been imported earlier.
            ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        what = f"join Ray at {address}; check cluster.address" if address else "start Ray"
        raise SaltusError(f"cannot {what} ({describe(error):.300})") from error


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
