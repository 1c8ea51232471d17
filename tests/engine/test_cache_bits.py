"""The 8-bit KV cache, and what a token of any cache costs."""

import pytest
import torch
from support.models import (
    assert_matches_rows,
    make_engine,
    plain_scores,
    random_calls,
    random_model,
    relative_error,
    requests_like,
    sample,
    sampled_logprobs,
)

from saltus import SaltusError
from saltus.engine.budgets import cache_bytes

LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 3,
}


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_an_8_bit_cache_samples_and_trains_close_to_the_exact_model(kind):
    model = random_model(kind)
    engine = make_engine(model, cache_bits=8, batch_tokens=20)
    calls = sample(engine, requests_like(random_calls(0)))
    assert 1e-5 < relative_error(sampled_logprobs(calls), plain_scores(model, calls)[0]) < 0.01
    assert_matches_rows(engine, model, calls, tolerance=0.05)


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("deepseek_v3", LATENT)])
@pytest.mark.parametrize("bits", [None, 8])
def test_the_bytes_of_a_token_are_those_that_the_cache_takes(kind, changes, bits):
    engine = make_engine(random_model(kind, **changes), cache_bits=bits, top_layers=1)
    sample(engine, requests_like(random_calls(0, count=4)))
    store = engine.kv_cache.store
    taken = sum(rows.nbytes for rows in [*store.hidden.values(), *store.keys_and_values.values()])
    assert taken == store.capacity * cache_bytes(engine.network.config, torch.float32.itemsize, bits)


def test_rows_have_no_8_bit_cache():
    with pytest.raises(SaltusError, match="cache_bits needs a model that runs on the token tree"):
        make_engine(cache_bits=8, share_prefixes=False)
