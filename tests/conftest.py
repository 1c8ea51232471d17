import os
import signal
import sys
from pathlib import Path

import pytest

if os.environ.get("SALTUS_TEST_DEVICE") != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is imported.


@pytest.fixture(autouse=True, scope="session")
def _one_thread_per_worker():
    if "PYTEST_XDIST_WORKER" in os.environ:
        import torch

        torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored, and several tests send one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _temporary_folders_leave_the_import_path(tmp_path_factory):
    """Loading `./file.py:Name` adds the file's folder, and what lies there decides which runs are trusted."""
    yield
    temporary = tmp_path_factory.getbasetemp()
    sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(temporary)]


@pytest.fixture(autouse=True)
def _secrets_are_forgotten():
    """A process takes every secret that it has met out of what it writes, but not for other tests."""
    from saltus import credentials

    before = credentials._known, credentials._spellings
    yield
    credentials._known, credentials._spellings = before
