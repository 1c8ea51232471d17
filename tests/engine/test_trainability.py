"""A model trains properly, or is refused before any step."""

import pytest
import torch
from support.models import (
    END,
    assert_matches_rows,
    make_engine,
    random_calls,
    random_model,
    twin,
)

from saltus import Call, SaltusError
from saltus.engine import Engine
from saltus.engine.models import loading
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.engine.settings import ModelSettings

EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 48, "attn_temperature_tuning": False},
}


@pytest.mark.parametrize("kind", EXPERTS)
def test_lora_reaches_routed_experts(kind, tmp_path):
    model, calls = random_model(kind, **EXPERTS[kind]), random_calls(0, count=6)
    engine = make_engine(model, lora_rank=2, top_layers=2)
    assert_matches_rows(engine, twin(engine, model, tmp_path), calls)
    experts = {name: weight for name, weight in engine.parameters.items() if ".experts." in name}
    assert len(experts) == 2 * 2 * 2 and all(weight.grad.any() for weight in experts.values())
    again = make_engine(model, lora_rank=2, top_layers=2)
    again.load_state_dict({name: torch.zeros_like(weight) for name, weight in again.parameters.items()})
    again.restore(tmp_path)
    torch.testing.assert_close(again.score(calls).logprobs, engine.score(calls).logprobs)


def test_a_stored_adapter_that_left_the_experts_alone_opens_and_trains_on(tmp_path, monkeypatch):
    model, calls = random_model("qwen3_moe", **EXPERTS["qwen3_moe"]), random_calls(0, count=6)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "routed_experts", lambda *_: [])
        (stored := make_engine(model, lora_rank=2)).save(tmp_path)
    (engine := make_engine(model, lora_rank=2)).restore(tmp_path)
    torch.testing.assert_close(logprobs := engine.score(calls).logprobs, stored.score(calls).logprobs)
    logprobs.sum().backward()
    assert all(
        w.grad.any() for name, w in engine.parameters.items() if "experts" in name and "lora_B" in name
    )


def test_an_adapter_that_cannot_reach_the_experts_scores_and_does_not_train():
    model = random_model("qwen3_moe", **EXPERTS["qwen3_moe"])
    engine = Engine(model, tiny_tokenizer(), ModelSettings(adapter="dora"))
    with torch.no_grad():
        assert len(engine.score(random_calls(0)).logprobs)
    with pytest.raises(SaltusError, match="cannot reach this model's routed experts"):
        engine.micro_batches(random_calls(0))


@pytest.mark.parametrize("noise", [0.0, 0.001])
def test_an_end_token_that_was_never_trained_is_not_taught_through_a_frozen_head(noise):
    model = random_model()
    model.lm_head.weight.data[END] = model.lm_head.weight[-1] + noise * torch.randn(32)
    taught = [Call((5, 6), (7, END), "dd")]
    for frozen in ({"lora_rank": 2}, {"top_layers": 1}):
        with pytest.raises(SaltusError, match=r"never trained its end token <\|end\|>"):
            make_engine(model, **frozen).micro_batches(taught)
    assert len(make_engine(model).score(taught).logprobs) == 2
    chosen = Call((5, 6), (7, END), "df", choices=((7, END), (8, END)))
    assert len(make_engine(model, lora_rank=2).score([chosen]).logprobs) == 1


def test_a_base_model_that_can_end_another_way_learns_from_reward():
    model = random_model(eos_token_id=[END, 9])
    model.lm_head.weight.data[END] = model.lm_head.weight[-1]
    engine = make_engine(model, lora_rank=2)
    assert len(engine.score([Call((5, 6), (7, 9), "ss")]).logprobs) == 2
    with pytest.raises(SaltusError, match="never trained its end token"):
        engine.score([Call((5, 6), (7, END), "dd")])


def test_a_token_without_an_embedding_is_spelled_out_or_refused():
    tokenizer = tiny_tokenizer(["word"])
    model = random_model(vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<extra>"])
    template = make_engine(model, tokenizer=tokenizer).template
    ids = template.encode(template.render([{"role": "user", "content": "a <extra> word"}]), opening=True)
    assert max(ids) < model.config.vocab_size and "a <extra> word" in template.decode(ids)
    with pytest.raises(SaltusError, match=r"more tokens than the model has embeddings.*'word'"):
        make_engine(random_model(vocab_size=len(tokenizer) - 2), tokenizer=tokenizer)
    tokenizer.chat_template = "<extra>" + tokenizer.chat_template
    with pytest.raises(SaltusError, match=r"more tokens than the model has embeddings.*'<extra>'"):
        make_engine(model, tokenizer=tokenizer)


def test_the_tiny_tokenizer_takes_a_lone_surrogate():
    assert "udce" in tiny_tokenizer(["caf\udce9"]).get_vocab()
