"""Training keeps its tensors on one device, and a decoded token costs a fixed number of transfers."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest
import torch
from support import second_device
from support.models import make_engine, sample
from support.runs import metrics_of
from test_methods import RECIPES, SHORT

from saltus import SaltusError
from saltus.engine import fast_paths
from saltus.engine.cuda import graphs
from saltus.engine.generation import Request
from saltus.objectives import Tokens
from saltus.train import setup, train
from saltus.train.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("second_device")]

# Besides those of objectives and critics, the recipes whose signals, forks or agents use the model.
METHODS = {name: needed for name, (needed, *_) in RECIPES.items()} | {
    name: {} for name in ("igpo", "arpo", "appo", "t2po", "at2po")
}
KEPT = []


def start():
    torch.set_num_threads(1)
    KEPT.append(second_device.install())
    fast_paths.is_gpu = lambda device: True
    RunFolder.write_report, setup.VOCABULARY_EPISODES = lambda folder: None, 8


@pytest.fixture(scope="module")
def on_device():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def train_and_resume(name, out):
    changes = SHORT | METHODS[name] | {"engine.attention": "blocks", "eval.tasks": 1}
    changes |= {"train.epochs": 1, "rollout.group_size": 2} if "train.epochs" in changes else {}
    second_device.TRANSFERS.clear()
    train(name, changes, out=out)
    train(name, changes | {"train.updates": changes["train.updates"] + 1}, out=out, resume=True)
    return changes["train.updates"] + 1, second_device.TRANSFERS


@pytest.mark.parametrize("name", METHODS)
def test_an_update_and_a_resume(name, on_device, tmp_path):
    updates, transfers = on_device(train_and_resume, name, tmp_path)
    assert len(metrics_of(tmp_path)) == updates and transfers["uploads"] > 0


def train_with_a_table_on_the_cpu(out):
    def by_turn(tokens, values):
        table = torch.zeros(len(tokens.batch), 50)
        return table.index_put((tokens.episodes, tokens.turns), values, accumulate=True)

    with patch.object(Tokens, "by_turn", by_turn):
        train_and_resume("steppo", out)


def test_a_planted_fault_is_found(on_device, tmp_path):
    with pytest.raises(SaltusError, match="tensors on two devices"):
        on_device(train_with_a_table_on_the_cpu, tmp_path)


def transfers_for_a_token(episodes, uses_graphs):
    """The kernels cannot read a simulated device, so here they only leave zeros."""
    from saltus.engine.cuda import attention, kernels

    class Nothing:
        def __getitem__(self, grid):
            return lambda *arguments, **options: arguments[5].zero_()

    engine, counts = make_engine(lora_rank=2, attention="blocks"), []
    engine.template.end_tokens = frozenset()
    engine.network.cached_attention, engine.network.uses_graphs = attention.KernelAttention, uses_graphs
    with patch.object(kernels, "forward", Nothing()), patch.object(graphs, "EAGER_PASSES", 10):
        for tokens in (2, 3):
            engine.kv_cache.clear()
            second_device.TRANSFERS.clear()
            sample(engine, [Request((1 + n,) * 9, n, tokens) for n in range(episodes)])
            counts.append(Counter(second_device.TRANSFERS))
    return counts[1] - counts[0]


@pytest.mark.parametrize(("uses_graphs", "uploads"), [(True, 3), (False, 8)])
@pytest.mark.parametrize("episodes", [8, 128])
def test_a_decoded_token_reads_the_device_once(episodes, uses_graphs, uploads, on_device):
    pytest.importorskip("triton")
    assert on_device(transfers_for_a_token, episodes, uses_graphs) == {"reads": 1, "uploads": uploads}
