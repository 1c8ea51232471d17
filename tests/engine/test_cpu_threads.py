"""The thread count stays within the cores that the process may use, and that are free."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from saltus.engine.cpu import cpu_threads, resources


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"jobs/cpu.max": "400000 100000", "jobs/mine/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_affinity_and_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    for name, text in {**files, "membership": "0::/jobs/mine"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", tmp_path / "membership")
    assert resources.available_cores() == expected


def test_threads_follow_the_load_within_the_quota_and_the_users_setting(monkeypatch):
    machine = {"threads": 64, "busy": 0.0, "clock": 0.0}
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(cpu_threads, "available_cores", lambda: 6)
    monkeypatch.setattr(cpu_threads, "busy_seconds", lambda: machine["busy"])
    monkeypatch.setattr(cpu_threads, "time", SimpleNamespace(monotonic=lambda: machine["clock"]))
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine["threads"])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: machine.update(threads=count))
    threads = cpu_threads.Threads()

    def beside(load):
        machine.update(clock=machine["clock"] + 1, busy=machine["busy"] + load)
        threads.follow_load()
        return machine["threads"]

    assert [beside(load) for load in (0, 2.1, 2.6, 9, 0.1)] == [6, 6, 5, 1, 6]
    machine["threads"] = 2
    assert [beside(load) for load in (0, 7, 0)] == [2, 1, 2]


def test_another_programs_work_is_seen():
    before = cpu_threads.busy_seconds()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert cpu_threads.busy_seconds() - before > 0.3
