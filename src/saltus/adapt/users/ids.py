"""When two spellings of a user's id mean one person, and when they only might."""

import hashlib
import unicodedata
from collections.abc import Iterable

from saltus.errors import SaltusError


def tidy(user: str) -> str:
    """The id without what a reader cannot see: extra spaces, invisible characters, and Unicode's forms."""
    visible = "".join(character for character in user if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def folded(user: str) -> str:
    """The same for ids that also differ in case or in the width of their letters."""
    return tidy(unicodedata.normalize("NFKC", user).casefold())


def resembles(user: str, other: str) -> bool:
    """Also with other accents or punctuation. That is too loose to refuse a file for, but worth naming."""
    ours, theirs = (
        "".join(filter(str.isalnum, unicodedata.normalize("NFD", folded(name)))) or folded(name)
        for name in (user, other)
    )
    return ours == theirs


def hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def refuse_look_alikes(new: Iterable[str], known: Iterable[str] = ()) -> None:
    """Merging two people would show one the other's text. Splitting one would hide a part from `delete`."""
    known = set(known)
    seen = {folded(user): user for user in sorted(known)}
    for user in new:
        if user not in known and (other := seen.setdefault(folded(user), user)) != user:
            raise SaltusError(
                f"the ids {other!r} and {user!r} look alike; if they are one person, spell them the same, "
                "and if they are two, set data.case_sensitive=true"
            )
