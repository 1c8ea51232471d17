"""Command parsing and SQuAD-style answer scoring, which the question-answering environments share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

_NUMBER = re.compile(r"(?:(?<![\w-])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:/\d+)?|(?<![\w.])\.\d+)")
_HEDGE = re.compile("not|never|neither|nor|or|either|except|than|[<>≤≥≠]")
_DENIED = re.compile(r"\b(not|never|cannot)( (yet|be|been))*$")


def read_command(action: str, *verbs: str) -> tuple[str, str]:
    """Return the verb that opens an action and the rest of that line, or two empty strings."""
    match = re.match(rf"({'|'.join(verbs)})\b:?(.*)", action.strip(), re.IGNORECASE)
    return (match[1].lower(), match[2].strip()) if match else ("", "")


def excerpt(text: str, limit: int) -> str:
    return text[:limit] + " [cut]" * (len(text) > limit)


def score_answer(answer: str, references: Iterable[str]) -> dict[str, float]:
    """Return `exact_match` and word-level `f1`, each against the best of the references.

    Unlike in SQuAD, shared words earn nothing beside a denial, a bound, a second guess or a wrong number.
    """
    given, wanted = _words(answer), list(map(_words, references))
    if not given:
        return {"exact_match": 0.0, "f1": 0.0}
    if _joined(given) in map(_joined, wanted):
        return {"exact_match": 1.0, "f1": 1.0}
    overlaps = [
        (Counter(given) & Counter(words)).total() / (len(given) + len(words))
        for words in wanted
        if not _contradicts(given, words)
    ]
    return {"exact_match": 0.0, "f1": 2 * max(overlaps, default=0.0)}


def mentions(text: str, phrase: str) -> bool:
    """Tell whether a text has a phrase, as whole words or numbers, and does not negate it."""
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
    """Join words without spaces, so that "e-mail" is "email", while "1 2" is not "12"."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))


def _words(text: str) -> list[str]:
    """Tokenize and drop articles, except a final one, since the answer may be "A" or "vitamin A"."""
    tokens = _tokens(text, "")
    words = [word for word in tokens[:-1] if word not in ("a", "an", "the")] + tokens[-1:]
    return words or text.split()


def _tokens(text: str, apostrophe: str = " ") -> list[str]:
    """Split into lower-case words without punctuation, and numbers in one canonical spelling."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"n['\u2019]t\b", " not", text)
    text = re.sub(r"(?<=\b[^\W\d])\.(?=[^\W\d]\b)", "", re.sub(r"['\u2019]", apostrophe, text))  # U.S.
    # Vowel signs of Indic scripts are marks, which `\w` leaves out.
    marks = re.escape("".join({c for c in text if unicodedata.category(c).startswith("M")}))
    tokens = re.findall(rf"{_NUMBER.pattern}(?!\w)|[\w{marks}]+(?:\+\+|#)?|[<>≤≥≠]", text.replace("_", " "))
    return [_canonical_number(token) if _NUMBER.fullmatch(token) else token for token in tokens]


def _canonical_number(number: str) -> str:
    number = re.sub(r"[,$]", "", number)
    return re.sub(r"^(-?)\.", r"\g<1>0.", number).rstrip("0").rstrip(".") if "." in number else number
