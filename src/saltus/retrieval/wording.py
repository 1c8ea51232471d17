"""What a question says, by which equal ones are kept on one side of a split."""

import re
import unicodedata


def wording(text: str) -> str:
    """The same for texts that differ only in case, spacing, Unicode form, or the marks at their ends."""
    return " ".join(re.findall(r"\w+|\S", unicodedata.normalize("NFKC", text).casefold())).strip(" ?!.。\"'")
