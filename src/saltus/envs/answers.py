"""What the games of searching and answering share: commands, passages, and scores as in SQuAD."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable

_TYPESET = "\u2018\u2019\u201c\u201d\u2013\u2014"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation + _TYPESET)


def read_command(action: str, *verbs: str) -> tuple[str, str]:
    """The verb that opens an action and the rest of that line, or two empty strings."""
    found = re.match(rf"({'|'.join(verbs)})\b:?(.*)", action.strip(), re.IGNORECASE)
    return (found[1].lower(), found[2].strip()) if found else ("", "")


def excerpt(text: str, most: int) -> str:
    return text[:most] + " [cut]" * (len(text) > most)


def score_answer(answer: str, references: Iterable[str]) -> dict[str, float]:
    """`exact_match`, and `f1` over words. Each is the best that any reference gives."""
    given, wanted = _words(answer), list(map(_words, references))
    if not given:
        return {"exact_match": 0.0, "f1": 0.0}
    shared = [(Counter(given) & Counter(words)).total() / (len(given) + len(words)) for words in wanted]
    return {"exact_match": float(given in wanted), "f1": 2 * max(shared, default=0.0)}


def _words(text: str) -> list[str]:
    """Without case, punctuation and articles, unless they are all there is: the answer may be "A"."""
    bare = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split() or bare.split() or text.split()
