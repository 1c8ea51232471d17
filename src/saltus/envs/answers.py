"""What the games of searching and answering share: commands, passages, and scores as in SQuAD."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

_NUMBER = re.compile(r"(?:(?<![\w-])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:/\d+)?|(?<![\w.])\.\d+)")
_HEDGE = re.compile("not|never|neither|nor|or|either|except|than|[<>≤≥≠]")
_DENIED = re.compile(r"\b(not|never|cannot)( (yet|be|been))*$")


def read_command(action: str, *verbs: str) -> tuple[str, str]:
    """The verb that opens an action and the rest of that line, or two empty strings."""
    found = re.match(rf"({'|'.join(verbs)})\b:?(.*)", action.strip(), re.IGNORECASE)
    return (found[1].lower(), found[2].strip()) if found else ("", "")


def excerpt(text: str, most: int) -> str:
    return text[:most] + " [cut]" * (len(text) > most)


def score_answer(answer: str, references: Iterable[str]) -> dict[str, float]:
    """`exact_match`, and `f1` over words. Each is the best that any reference gives.

    Unlike in SQuAD, shared words earn nothing beside a denial, a bound, a second guess or a wrong number.
    """
    given, wanted = _words(answer), list(map(_words, references))
    if not given:
        return {"exact_match": 0.0, "f1": 0.0}
    if _joined(given) in map(_joined, wanted):
        return {"exact_match": 1.0, "f1": 1.0}
    shared = [
        (Counter(given) & Counter(words)).total() / (len(given) + len(words))
        for words in wanted
        if not _contradicts(given, words)
    ]
    return {"exact_match": 0.0, "f1": 2 * max(shared, default=0.0)}


def mentions(text: str, phrase: str) -> bool:
    """Whether a text has a phrase, as whole words or numbers, and does not deny it."""
    words, wanted = _tokens(text), _tokens(phrase)
    if not wanted:
        return phrase in text
    return any(
        words[i : i + len(wanted)] == wanted and not _DENIED.search(" ".join(words[max(0, i - 3) : i]))
        for i in range(len(words))
    )


def _contradicts(given: list[str], wanted: list[str]) -> bool:
    added = set(given) - set(wanted)
    has_number = any(map(_NUMBER.fullmatch, wanted))
    return any(_HEDGE.fullmatch(word) or (has_number and _NUMBER.fullmatch(word)) for word in added)


def _joined(words: list[str]) -> str:
    """So that "e-mail" is "email", while "1 2" is not "12"."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))


def _words(text: str) -> list[str]:
    """Without articles, unless they are all there is or come last: the answer may be "A" or "vitamin A"."""
    tokens = _tokens(text, "")
    words = [word for word in tokens[:-1] if word not in ("a", "an", "the")] + tokens[-1:]
    return words or text.split()


def _tokens(text: str, apostrophe: str = " ") -> list[str]:
    """Words without case or punctuation, and numbers in one spelling, with their signs and points."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"n['\u2019]t\b", " not", text)
    text = re.sub(r"(?<=\b[^\W\d])\.(?=[^\W\d]\b)", "", re.sub(r"['\u2019]", apostrophe, text))  # U.S.
    # Vowel signs of Indic scripts are marks, which `\w` leaves out.
    marks = re.escape("".join({c for c in text if unicodedata.category(c).startswith("M")}))
    tokens = re.findall(rf"{_NUMBER.pattern}(?!\w)|[\w{marks}]+(?:\+\+|#)?|[<>≤≥≠]", text.replace("_", " "))
    return [_spelled(token) if _NUMBER.fullmatch(token) else token for token in tokens]


def _spelled(number: str) -> str:
    number = re.sub(r"[,$]", "", number)
    return re.sub(r"^(-?)\.", r"\g<1>0.", number).rstrip("0").rstrip(".") if "." in number else number
