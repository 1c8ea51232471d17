"""ROUGE's F-measures, without stemming."""

import re
from collections import Counter


def words_of(text: str, ascii_only: bool = False) -> list[str]:
    """Split a text into lower-case words.

    `ascii_only` tokenises as Google's `rouge_score` does, which leaves nothing of most languages.
    """
    return re.findall(r"[a-z0-9]+" if ascii_only else r"[^\W_]+", text.lower())


def rouge_1(reply: list[str], reference: list[str]) -> float:
    """The F-measure of the words that two texts share."""
    return 2 * (Counter(reply) & Counter(reference)).total() / (len(reply) + len(reference) or 1)


def rouge_l(reply: list[str], reference: list[str]) -> float:
    """The F-measure of the longest common subsequence."""
    lcs = [0] * (len(reference) + 1)
    for word in reply:
        previous = lcs.copy()
        for i, other in enumerate(reference):
            lcs[i + 1] = previous[i] + 1 if word == other else max(previous[i + 1], lcs[i])
    return 2 * lcs[-1] / (len(reply) + len(reference) or 1)
