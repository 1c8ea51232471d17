"""Confining a reply to a list of choices, token by token.

At each token the model's distribution is renormalised over the tokens that keep the reply within some
choice. The sampler and the trainer both ask this module, so they use one distribution.
"""

from bisect import bisect_left, bisect_right
from functools import lru_cache

from saltus.records import FORCED, Ids


class _Trie(dict[Ids, Ids]):
    """From the start of a reply to the tokens that may follow. A node is made when it is first asked for."""

    def __init__(self, choices: tuple[Ids, ...]) -> None:
        self._sorted = sorted(choices)

    def __missing__(self, start: Ids) -> Ids:
        choices, allowed = self._sorted, []
        i = bisect_right(choices, start)
        while i < len(choices) and choices[i][: len(start)] == start:
            allowed.append(token := choices[i][len(start)])
            i = bisect_left(choices, (*start, token + 1), i)
        self[start] = tuple(allowed)
        return self[start]


_trie_of = lru_cache(maxsize=1024)(_Trie)


def allowed_after(choices: tuple[Ids, ...], start: Ids) -> Ids:
    """The tokens that may follow `start`; none once it is a whole choice."""
    return _trie_of(choices)[start]


@lru_cache(maxsize=1024)
def origins_of(reply: Ids, choices: tuple[Ids, ...] | None, origin: str) -> str:
    """`origin` for each token of `reply` that was a decision, and `FORCED` for the others."""
    if choices is None:
        return origin * len(reply)
    trie = _trie_of(choices)
    return "".join(origin if len(trie[reply[:i]]) > 1 else FORCED for i in range(len(reply)))
