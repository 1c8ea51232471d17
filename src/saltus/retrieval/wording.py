"""Normalising a question's text, so that duplicates stay on one side of a split."""

import re
import unicodedata


def wording(text: str) -> str:
    """The text, normalised for case, spacing, Unicode form and the punctuation at its ends."""
    return " ".join(re.findall(r"\w+|\S", unicodedata.normalize("NFKC", text).casefold())).strip(" ?!.。\"'")
