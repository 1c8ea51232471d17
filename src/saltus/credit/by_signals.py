"""Methods that go by what a model says of each step. `saltus.signals` computes their inputs."""

import numpy as np

from saltus.credit.contract import Floats


def _sigmoid(values: Floats) -> Floats:
    return (1 + np.tanh(values / 2)) / 2
