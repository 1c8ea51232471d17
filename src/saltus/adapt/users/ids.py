"""Normalising and hashing user ids, and noticing two ids that may be one person."""

import hashlib
import unicodedata
from collections.abc import Iterable

from saltus.errors import SaltusError


def tidy(user: str) -> str:
    """The id in Unicode's NFC form, without extra spaces or invisible characters."""
    visible = "".join(character for character in user if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def folded(user: str) -> str:
    """The tidied id, with differences of case and letter width removed too."""
    return tidy(unicodedata.normalize("NFKC", user).casefold())


def resembles(user: str, other: str) -> bool:
    """Whether two ids differ only in case, accents or punctuation. This is too loose to refuse a file."""
    first, second = (
        "".join(filter(str.isalnum, unicodedata.normalize("NFD", folded(name)))) or folded(name)
        for name in (user, other)
    )
    return first == second


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def refuse_look_alikes(new: Iterable[str], known: Iterable[str] = ()) -> None:
    """Refuse a new id that folds to the same as another.

    Merging two people would show one the other's text. Splitting one would hide a part from `delete`.
    """
    known = set(known)
    seen = {folded(user): user for user in sorted(known)}
    for user in new:
        if user in known:
            continue
        other = seen.setdefault(folded(user), user)
        if other != user:
            raise SaltusError(
                f"the ids {other!r} and {user!r} look alike; if they are one person, spell them the same, "
                "and if they are two, set data.case_sensitive=true"
            )
