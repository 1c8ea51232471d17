"""Constrained decoding under a JSON schema, with llguidance."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from saltus.engine.chat.template import Template
from saltus.errors import SaltusError
from saltus.extras import require

# Free white space would let a small model pad for ever.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@lru_cache(maxsize=4)
def _vocabulary(template: Template, size: int) -> Any:
    import llguidance.hf

    return llguidance.hf.from_tokenizer(template.tokenizer, size, template.end_token, slices=[])


class Grammar:
    """The grammar's state for one reply. `size` is the number of the model's logits."""

    def __init__(self, schema: Mapping[str, Any], template: Template, size: int) -> None:
        require("evolve", "llguidance")
        from llguidance import LLMatcher

        rules = LLMatcher.grammar_from_json_schema(json.dumps(schema), _LAYOUT)
        self._matcher = LLMatcher(_vocabulary(template, size), rules, log_level=0)
        self._end = template.end_token
        if self._matcher.is_error():
            raise SaltusError(
                f"a reply cannot be constrained to this schema: {self._matcher.get_error():.200}"
            )

    def forbidden(self) -> torch.Tensor:
        """Return a mask of the tokens that may not come next."""
        return torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) == 0

    def after(self, token: int) -> list[int]:
        """Consume a token, and return those that must follow it, the end token among them."""
        self._matcher.consume_token(token)
        forced = self._matcher.compute_ff_tokens()
        self._matcher.consume_tokens(forced)
        return [*forced, self._end] if self._matcher.is_stopped() and token != self._end else forced
