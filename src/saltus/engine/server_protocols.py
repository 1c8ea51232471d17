"""What vLLM and SGLang are sent, and what they answer. No default is left to bend a sample."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from saltus.engine.generation import Request

Post = tuple[str, dict[str, Any]]
"""A route and its body."""


class Written(NamedTuple):
    ids: Sequence[int]
    logprobs: Sequence[float]
    ending: str
    """`stop`, `length` or `abort`."""


class Dialect(NamedTuple):
    generate: Callable[[Request, Collection[int], str, bool], Post]
    """From a request, the end tokens, the name of the weights, and whether those are an adapter."""
    read: Callable[[Any], Written]
    prefix: str
    """Of the routes for adapters."""
    load_model: Callable[[str, str], Post]
    """From a name and a folder."""
    sleep: Post
    wake: Post
    takes_choices: bool = False
    """Whether `generate` takes choices of one token each, and gives the probability among those."""


def _plain(request: Request, ends: Collection[int]) -> dict[str, Any]:
    return {
        "temperature": request.temperature,
        "top_p": 1.0,
        "top_k": -1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "stop": list(request.stop),
        "stop_token_ids": sorted(ends),
        "skip_special_tokens": False,
    }


def _ask_vllm(request: Request, ends: Collection[int], name: str, is_adapter: bool) -> Post:
    body = {"prompt": request.prompt, "max_tokens": request.max_tokens, "seed": request.seed % 2**63}
    # The salt keeps blocks that older weights computed out of this request's prefix cache.
    body |= {"logprobs": 0, "return_token_ids": True, "cache_salt": name} | _plain(request, ends)
    if request.choices:
        body["allowed_token_ids"] = [token for [token] in request.choices]
    return "/v1/completions", body | ({"model": name} if is_adapter else {})


def _read_vllm(answer: Any) -> Written:
    [choice] = answer["choices"]
    if choice["finish_reason"] == "abort":
        return Written((), (), "abort")
    return Written(choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"])


def _ask_sglang(request: Request, ends: Collection[int], name: str, is_adapter: bool) -> Post:
    own = {"max_new_tokens": request.max_tokens, "sampling_seed": request.seed % 2**31}
    body = {
        "input_ids": request.prompt,
        "return_logprob": True,
        "sampling_params": own | _plain(request, ends),
    }
    return "/generate", body | ({"lora_path": name} if is_adapter else {})


def _read_sglang(answer: Any) -> Written:
    about = answer["meta_info"]
    triples = about.get("output_token_logprobs") or ()
    return Written([own[1] for own in triples], [own[0] for own in triples], about["finish_reason"]["type"])


DIALECTS = {
    "vllm": Dialect(
        _ask_vllm,
        _read_vllm,
        "/v1",
        lambda name, path: (
            "/collective_rpc",
            {"method": "reload_weights", "kwargs": {"weights_path": path}},
        ),
        ("/sleep?level=1", {}),
        ("/wake_up", {}),
        takes_choices=True,
    ),
    "sglang": Dialect(
        _ask_sglang,
        _read_sglang,
        "",
        lambda name, path: (
            "/update_weights_from_disk",
            {"model_path": path, "weight_version": name, "flush_cache": True},
        ),
        ("/release_memory_occupation", {}),
        ("/resume_memory_occupation", {}),
    ),
}
