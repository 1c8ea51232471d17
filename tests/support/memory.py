import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made inside the block hold at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (size := tensor.untyped_storage().nbytes()) > 2**12:
                self.live[StorageWeakRef(tensor.untyped_storage())] = size
        self.peak = max(self.peak, sum(self.live.values()))
        return result


class ProcessGrowth:
    """The most bytes by which the process grows inside the block, which counts the heap's holes too."""

    def __enter__(self):
        process, self.done, self.peak = psutil.Process(), threading.Event(), 0
        start = process.memory_info().rss

        def watch():
            while not self.done.wait(0.01):
                self.peak = max(self.peak, process.memory_info().rss - start)

        threading.Thread(target=watch).start()
        return self

    def __exit__(self, *_):
        self.done.set()


def in_a_new_process(function, *arguments):
    """A heap that other tests have used has room to hide growth in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()
