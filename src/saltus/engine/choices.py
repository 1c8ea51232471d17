"""Constrained decoding over a list of choices.

At each token the model's distribution is renormalised over the tokens that keep the reply within some choice.
Sampling and training both call this module, so they use one distribution.
"""

from bisect import bisect_left, bisect_right
from functools import lru_cache

from saltus.records import FORCED, Ids


class _Trie(dict[Ids, Ids]):
    """A map from a reply's prefix to the tokens that may follow. A node is made when it is first read."""

    def __init__(self, choices: tuple[Ids, ...]) -> None:
        self._sorted = sorted(choices)

    def __missing__(self, prefix: Ids) -> Ids:
        choices, allowed = self._sorted, []
        i = bisect_right(choices, prefix)
        while i < len(choices) and choices[i][: len(prefix)] == prefix:
            token = choices[i][len(prefix)]
            allowed.append(token)
            i = bisect_left(choices, (*prefix, token + 1), i)
        self[prefix] = tuple(allowed)
        return self[prefix]


_trie_of = lru_cache(maxsize=1024)(_Trie)


def allowed_after(choices: tuple[Ids, ...], prefix: Ids) -> Ids:
    """Return the tokens that may follow `prefix`: none once it is a whole choice."""
    return _trie_of(choices)[prefix]


@lru_cache(maxsize=1024)
def origins_of(reply: Ids, choices: tuple[Ids, ...] | None, origin: str) -> str:
    """Make a reply's loss mask: `FORCED` for each token that was the only one allowed, and else `origin`."""
    if choices is None:
        return origin * len(reply)
    trie = _trie_of(choices)
    return "".join(origin if len(trie[reply[:i]]) > 1 else FORCED for i in range(len(reply)))
