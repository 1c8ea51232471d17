"""A small random transformer with a word-level tokenizer, for trying a recipe in seconds."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from saltus.credentials import scrub
from saltus.engine.network import seeded

MARKERS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
MAX_WORDS = 2000


def tiny_shape(name: str) -> tuple[int, int] | None:
    """Return the hidden size and the depth, if `name` is `tiny` (64 by 2) or like `tiny-128x4`."""
    match = re.fullmatch(r"tiny(?:-([1-9]\d*)x([1-9]\d*))?", name)
    return match and (int(match[1] or 64), int(match[2] or 2))


def tiny_tokenizer(texts: Iterable[str] = ()) -> Any:
    """Make a tokenizer with one token for each common word of `texts`, which spells all else in bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = (text.encode(errors="backslashreplace").decode() for text in texts)  # As `Template` shows them.
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(scrub(text)))
    words = sorted(word for word, _ in counts.most_common(MAX_WORDS))
    vocabulary = dict.fromkeys([*MARKERS, *sorted(splitter.alphabet()), *words])
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(vocabulary)}, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    backend.add_special_tokens(MARKERS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=MARKERS[0], pad_token=MARKERS[0], chat_template=TEMPLATE
    )


def tiny_model(tokenizer: Any, width: int, depth: int, seed: int) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=depth,
        num_attention_heads=max(1, width // 16) if width % 16 == 0 else 1,
        head_dim=16,
        max_position_embeddings=8192,
        initializer_range=0.5 * width**-0.5,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with seeded(seed):
        return AutoModelForCausalLM.from_config(config)
