import signal
import threading
import time

import pytest

from saltus.aio import gather, run_sync
from saltus.envs import Rewards
from saltus.envs.host import EnvironmentFailure, hosted


class TooSlow(Exception):
    pass


def limited(seconds, work):
    """As checkers set their time limits."""

    def ring(number, frame):
        raise TooSlow("late")

    previous = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return work()
    except TooSlow as error:
        return str(error)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def spin():
    give_up = time.monotonic() + 20
    while time.monotonic() < give_up:
        pass


def test_each_thread_has_an_alarm_of_its_own():
    before = signal.getsignal(signal.SIGALRM)
    jobs = lambda: limited(0.05, spin), lambda: limited(30, lambda: time.sleep(0.3) or "done")
    assert run_sync(gather(map(hosted, jobs))) == ["late", "done"]
    assert signal.getsignal(signal.SIGALRM) is before and limited(0.01, spin) == "late"


def test_a_rule_may_set_an_alarm():
    rewards = Rewards(right=(1.0, lambda work: limited(30, lambda: work == "a")))
    assert run_sync(rewards.finish("a", "", success=True)).reward == 1


def test_an_alarm_that_is_left_set_is_cancelled():
    rang = threading.Event()
    run_sync(hosted(lambda: (signal.signal(signal.SIGALRM, lambda *_: rang.set()), signal.setitimer(0, 0.3))))
    assert not rang.wait(0.6)


def test_another_signal_names_its_cure():
    with pytest.raises(EnvironmentFailure, match=r"env\.process = true"):
        run_sync(hosted(lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL)))
