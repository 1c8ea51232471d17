"""The bytes that a token takes in the KV cache, against how far the model then is from the exact one.

The model reads the licence in this repository, and the KL divergence is over the whole vocabulary.
"""

import argparse
from pathlib import Path

import torch

from saltus.engine import Engine
from saltus.engine.budgets import cache_bytes
from saltus.engine.cache import TreeCache
from saltus.engine.settings import EngineSettings, ModelSettings

TEXT = Path(__file__).parents[1] / "LICENSE"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ModelSettings().name)
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()
    tables = {}
    for bits in (None, 8):
        settings = EngineSettings(dtype="float32", cache_bits=bits, cache_tokens=arguments.tokens)
        engine = Engine.load_frozen(arguments.model, settings)
        network, cache = engine.network, engine.kv_cache
        assert isinstance(cache, TreeCache)
        ids = engine.template.encode(" ".join(TEXT.read_text(encoding="utf-8").split()), opening=True)
        rows = cache.rows_of(list(ids[: arguments.tokens]))
        tables[bits] = network.head.logits(cache.store.read(network.layers.stop, rows)).log_softmax(-1)
    divergence = (tables[None].exp() * (tables[None] - tables[8])).sum(-1)
    for name, itemsize in {"float32": 4, "bfloat16": 2}.items():
        exact, small = (cache_bytes(network.config, itemsize, bits) for bits in (None, 8))
        print(f"Bytes a token with a {name} model: {exact:,}, and {small:,} in 8 bits")
    print(f"KL to the float32 model, nats a token: mean {divergence.mean():.2g}, most {divergence.max():.2g}")


if __name__ == "__main__":
    main()
