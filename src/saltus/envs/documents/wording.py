"""What the words of a question tell a reader."""

import re

_PAGES = re.compile(r"(?i)\b(?:pages?|slides?|pp?\.) ?(\d+(?:(?:, ?|,? and | to | ?- ?)\d+)*)")
_EMPTY = re.compile(
    "(?i)what|which|who|whom|whose|when|where|why|how|do|does|did|is|are|was|were|will|has|have|had"
    "|a|an|the|of|on|in|to|and|after|before|pages?"
)


def named_pages(question: str) -> list[int]:
    """Of a range, the two ends."""
    return [int(number) for found in _PAGES.findall(question) for number in re.findall(r"\d{1,9}", found)]


def queries(question: str) -> list[str]:
    """Searches to try in turn: the words that carry meaning, and then the longer half of them."""
    words = re.findall(r"\w+(?:'\w+)?", question)
    words = [word for word in words if not _EMPTY.fullmatch(word)] or question.split()
    longer = sorted(words, key=len, reverse=True)[: (len(words) + 1) // 2]
    return list(dict.fromkeys([" ".join(words), " ".join(word for word in words if word in longer)]))
