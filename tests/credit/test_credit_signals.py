"""What any estimator says when an input that it reads is missing."""

from dataclasses import replace

import pytest
from support.credit_cases import advantages, scored

from saltus import SaltusError
from saltus.credit import estimator, methods


@pytest.mark.parametrize("method", [method for method in methods() if method.signals], ids=lambda m: m.name)
def test_a_method_says_which_signal_it_lacks(method):
    with pytest.raises(SaltusError, match=f"{method.name} needs the signal '{method.signals[0]}'"):
        advantages([scored([0, 1]), scored([0])], method.name)


@pytest.mark.parametrize("method", ["salt", "graphgpo", "bellman"])
def test_a_missing_final_observation_is_named(method):
    group = [scored([0]), replace(scored([1]), final_observation="end")]
    assert "1 of 2 episodes lack a final_observation" in estimator(method)(group).notes[0]
    assert not estimator("gigpo")(group).notes
