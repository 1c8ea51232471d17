"""ROUGE's F-measures, without stemming."""

import re
from collections import Counter


def words_of(text: str, ascii_only: bool = False) -> list[str]:
    """Google's `rouge_score` keeps only ASCII letters and digits, which leaves nothing of most languages."""
    return re.findall(r"[a-z0-9]+" if ascii_only else r"[^\W_]+", text.lower())


def rouge_1(found: list[str], wanted: list[str]) -> float:
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted) or 1)


def rouge_l(found: list[str], wanted: list[str]) -> float:
    longest = [0] * (len(wanted) + 1)
    for word in found:
        before = longest.copy()
        for at, other in enumerate(wanted):
            longest[at + 1] = before[at] + 1 if word == other else max(before[at + 1], longest[at])
    return 2 * longest[-1] / (len(found) + len(wanted) or 1)
