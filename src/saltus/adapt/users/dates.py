"""Parsing dates as spreadsheets and exports write them. `dateutil` reads every form but bare numbers."""

import re
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from dateutil import parser

from saltus.errors import SaltusError

_NUMERIC = re.compile(r"(?<![\d/.-])(\d\d?)([/.-])(\d\d?)\2\d\d(\d\d)?\b")
_SPREADSHEET_ZERO = datetime(1899, 12, 30)


def is_day_first(dates: Iterable[str], file: object) -> bool:
    """Whether 03/04/2024 is in April, by the file's other dates."""
    matches = list(filter(None, map(_NUMERIC.search, dates)))
    day_first = any(int(match[1]) > 12 or match[2] == "." for match in matches)
    month_first = any(int(match[3]) > 12 for match in matches)
    if day_first and month_first:
        raise SaltusError(f"{file} has dates with the day first and with the month first; write them one way")
    ambiguous = next((match[0] for match in matches if int(match[1]) != int(match[3])), None)
    if ambiguous and not (day_first or month_first):
        raise SaltusError(f"{file}: {ambiguous} may have the day or the month first; set data.day_first")
    return day_first


def sortable(text: str, day_first: bool) -> str:
    """The date in UTC, in ISO format. A time with no zone counts as UTC. Raises `ValueError`."""
    try:
        date = _parsed(text, day_first)
        date = date.astimezone(UTC) if date.tzinfo else date
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{text!r:.60} is not a date; write it as in 2024-03-31") from None
    return date.replace(tzinfo=None).isoformat(timespec="microseconds")


def _parsed(text: str, day_first: bool) -> datetime:
    if number := re.fullmatch(r"(\d+)(\.\d+)?", text):
        digits = len(number[1])
        if digits == 5:
            return _SPREADSHEET_ZERO + timedelta(days=float(text))
        if digits in (9, 10, 12, 13):  # Unix time, in seconds or in milliseconds.
            return datetime.fromtimestamp(float(text) / (1000 if digits > 10 else 1), UTC)
        if digits not in (4, 8, 14) or float(number[2] or 0):
            raise ValueError
        text = number[1]
    with warnings.catch_warnings(action="ignore", category=parser.UnknownTimezoneWarning):
        date = parser.parse(
            text, default=datetime(4, 1, 1), dayfirst=day_first and bool(_NUMERIC.search(text))
        )
    if date.year == 4:  # The text has no year.
        raise ValueError
    return date
