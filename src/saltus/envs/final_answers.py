"""Extracts the one final answer that a reply to a mathematics question commits to."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

CONTEXT = 200
"""This many characters on each side of an answer are searched for a hedge."""
LONGEST = 2000
"""The most characters in an answer."""
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "k": 10**3, "million": 10**6, "billion": 10**9}
SCALES |= {"trillion": 10**12}
_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
_NUMBER = re.compile(
    r"""(?P<sign>(?<![\w)}])-|(?<![\d)}]\ )\b(?:minus|negative)\ )?
    (?: (?:(?P<whole>\d{1,99})(?:\ ?(?=\\)|\ (?=\d+/)))?
        (?:\\frac\ ?\{(?P<top>-?\d+)\}\ ?\{(?P<bottom>\d+)\}
          | (?P<over>\d{1,99})\ ?/\ ?(?P<under>\d+)(?!\.\d))
      | (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d)(?<![\w.]))(?:\.\d+)?)
        (?:e(?P<exponent>[-+]?\d\d?)
          | \ ?(?:\\times|\\cdot|[x*])\ ?10\ ?\^\ ?[{(]?(?P<power>[-+]?\d\d?)(?!\d)[})]?)?
    )""",
    re.VERBOSE,
)
_MARK = re.compile(
    r"\\boxed\s*\{|####(?![ \t]*(?:\d+\.[ \t]+)?[a-z*].*\n\s*\S)|\banswer\**(?: is\b:?|\s*[:=])",
    re.IGNORECASE,
)
_PLAINER = (
    (r"\\(?:text\w*|math\w+|mbox)\{([^{}]*)\}", r" \1 "),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"</?[a-z_]{2,}>|°|\^\{?\\circ\}?", " "),
    (r"\{,\}", ","),
    (r"\\%| ?\bper ?cent\b", "%"),
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    ("\N{MULTIPLICATION SIGN}", r"\\times "),
    ("\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    (r"\N{GREEK SMALL LETTER PI}|(?<![\\a-z])pi\b", r"\\pi "),
    (r"\N{SQUARE ROOT}(\d+)", r"\\sqrt{\1}"),
    (r"(?:(?<=[\d)])|(?<=\b[a-z]))\*\*(?=[\d(])", "^"),
    (r"\\(?:left|right|displaystyle)\b|(?<!\\)\\[,;!()\[\]]|\\?[$€£]|\*\*|`", ""),
    (r"(?:(?<!\\)\\ |\\q?quad|[^\S\n])+", " "),
    (r"(?<![\w)}] )(?<![\w)}])- (?=\d|\\frac)(?<!^- )(?<!\n- )", "-"),
)
_EXPLANATION = re.compile(r"[.;!] [a-z]|[,(]? ?\b(?:since|because|which|i\.e)\b|, (?:as|so)\b")

DENIAL = re.compile(
    r"""(?:\bnot|n't|\bnever|\bcannot|\bnor|\bneither|\bunlikely|\bdoubt|\bno\ way)
    (?:[ :]+(?:be|been|yet|to|equals?|exactly|quite|really|just|even|think|believe|say|sure|true|that|it|it's
        |is|the|final|correct|answer|[a-z]\ ?=))*[ :('"]*$""",
    re.VERBOSE,
)
"""This pattern matches the end of a text that negates what comes next."""
_HEDGE_BEFORE = re.compile(
    r"""(?: \b(?:than(?:\ or\ equal\ to)?|at\ (?:least|most)|up\ to|over|under|above|below|exceeds?|except
            |besides|(?:anything|everything|all|number)\ but|different\ from|unequal\ to|between|either|or
            |maybe|perhaps|possibly|(?:could|might|may)\ be|(?:half|root|multiple|factor|divisor)\ of|twice
            |almost|nearly)
        | (?<![-=])> | [<≤≥≠±] | [<>!]= | \\(?:[lg]eq?(?:slant)?|[lg]t|neq?|not\ ?=|pm|mp)
        | [\d}]\ ?,?\ ?and
    )[ ('"]*(?:\b[a-z]\ ?=\ ?)?$""",
    re.VERBOSE,
)
_HEDGE_AFTER = re.compile(
    r"""(?:\ ?%|\ [a-z]+\b){0,2}?[ ,('"]*
    (?: (?:or|maybe|perhaps|possibly|at\ (?:least|most)|and\ (?:up|above|over|below|under|more))\b
      | is(?:n't|\ not|\ wrong|\ incorrect|\ false|\ too|\ impossible)\b )
    | (?:[.!]\ |[.!\ ]*\n+)(?:or|maybe|perhaps)\b[a-z',\ ]{0,20}\d
    | \D{0,60}?\b(?:(?:could|might|may)\ also\ be|otherwise,?
                    |(?:wait|no|actually),\D{0,40}?it(?:'s|\ is))\ -?\d
    | \ ?(?:[,;]\ ?and|[,;]|and|to|through|\.\.+)\ ?(?:[a-z]\ ?=\ ?)?(?:-?\.?\d|\\)""",
    re.VERBOSE,
)
# More mathematics beside a number, which is then only a part of the answer.
_PART_BEFORE = re.compile(
    r"(?:[\d)}] ?(?:[-+*/x÷]|\\times|\\cdot|\\div|times|plus|minus|to|through) ?"
    r"|[\^_√]\(?|\d:|\{ ?|sqrt ?\(?|\b[a-z] ?[+/] ?)$"
)
_PART_AFTER = re.compile(
    r"[\^_²³(]|:\d|[a-fijnxyz]\b| ?(?:[+÷<>≤≥±]|\\(?!\\|end)|[-*/x] ?[\d(\\])"
    r"| (?:x|squared|cubed|factorial|and a half)\b"
    r"| (?:halves|thirds|fourths|fifths|tenths)\b| (?:plus|minus|times|divided by) \d| \.?\d"
)
_OR = re.compile(r"[ %,(}]*(or) +")
_LIST_BEFORE = re.compile(r"\d[,; ] ?$")


class Answer(NamedTuple):
    """An answer as `plain` gives it, and its exact value if it is a number."""

    text: str
    value: Fraction | None = None
    unit: str = ""
    """The word or the percent sign after the number."""


class Marked(NamedTuple):
    """The offsets of an answer marker, such as `####` or a box, and of the answer that it marks."""

    mark: int
    start: int
    end: int


def final_answer(reply: str, numeric: bool) -> Answer | None:
    """Return the last marked answer, or else the last number, or else the last line.

    A denial, a bound or a list of guesses is no answer.
    """
    marks = [mark for mark in marked(reply) if _has_answer(reply, mark, numeric)]
    if not marks:
        if numeric:
            return _last_number(_without_restatements(plain(reply)))
        return _in_words(reply.strip().rpartition("\n")[2])
    _, start, end = last = marks[-1]
    text, is_box = plain(reply[start:end]), reply[start - 1] == "{"
    before, after = (
        _context(reply[max(0, start - CONTEXT) : start]),
        _context(reply[end + is_box :][:CONTEXT]),
    )
    if len(marks) > 1 and marks[-2].end <= last.mark:
        previous = marks[-2]
        listed = not re.search(r"\w", re.sub(r"\b(and|or)\b", "", plain(reply[previous.end : last.mark])))
        earlier, later = read_answer(reply[previous.start : previous.end]), read_answer(text)
        is_prose = (
            reply[previous.mark] not in "\\#" and earlier.value is None
        )  # Such as "Answer: we add them."
        if (
            listed
            and not is_prose
            and (earlier != later if earlier.value is None else earlier.value != later.value)
        ):
            return None
    line = _without_restatements(before + text + after)
    before, text, after = line[: len(before)], line[len(before) :][: len(text)], line[len(before + text) :]
    if _hedged(before, after):
        return None
    return _stated_number(text) if numeric else _in_words(text)


def read_answer(text: str) -> Answer:
    """Parse a bare answer, as in a file of tasks. It is a number if at most a unit follows."""
    text = plain(text)
    number = _NUMBER.match(text)
    rest = text[number.end() :] if number else ""
    if number and re.fullmatch(r"| ?%| ?[a-z]{2,}| [mgls]", rest) and not _PART_AFTER.match(rest):
        return _valued(number)
    return Answer(text)


def marked(reply: str) -> Iterator[Marked]:
    opened, closing = [], {}  # In one pass, since a model that is stuck may open thousands of boxes.
    for brace in re.finditer("[{}]", reply):
        if brace[0] == "{":
            opened.append(brace.end())
        elif opened:
            closing[opened.pop()] = brace.start()
    for mark in _MARK.finditer(reply):
        if not mark[0].endswith("{"):
            padded = reply[mark.end() : mark.end() + LONGEST]
            rest = padded.lstrip("* \t\r\n")
            start = mark.end() + len(padded) - len(rest)
            yield Marked(mark.start(), start, start + len(rest.partition("\n")[0]))
        elif mark.end() in closing:
            yield Marked(mark.start(), mark.end(), closing[mark.end()])


def plain(text: str) -> str:
    """Lower-case a text, and strip Markdown, currency signs, and LaTeX's spacing and fonts."""
    text = re.sub(
        "[¼-¾⅐-⅞]", lambda sign: f" {Fraction(unicodedata.numeric(sign[0])).limit_denominator(10)}", text
    )
    text = text.lower()
    for pattern, replacement in _PLAINER:
        text = re.sub(pattern, replacement, text)
    return text.strip().rstrip(". ")


def _has_answer(reply: str, mark: Marked, numeric: bool) -> bool:
    """Tell whether a marker has an answer. Words such as "the answer is as follows" mark no number."""
    text = reply[mark.start : min(mark.end, mark.start + LONGEST)]
    if not numeric or reply[mark.mark] in "\\#":
        return bool(text.strip())
    return bool(re.search(r"\d", _in_digits(plain(text))))


def _context(text: str) -> str:
    """Normalise the text beside a marked answer, without markers. The spaces at its ends are kept."""
    return plain("|" + re.sub(r"\\boxed\s*\{|####", " ", text) + "|")[1:-1]


def _without_restatements(text: str) -> str:
    """Replace the `or` in "0.5 or 1/2", which is no second guess, by a word of equal length."""
    for first, second in pairwise(list(_NUMBER.finditer(text))):
        if word := _OR.fullmatch(text, first.end(), second.start()):
            left, right = (
                (a.value or 0) / (100 if a.unit == "%" else 1) for a in map(_valued, (first, second))
            )
            if left == right:
                text = f"{text[: word.start(1)]}is{text[word.end(1) :]}"
    return text


def _hedged(before: str, after: str) -> bool:
    before = before[-CONTEXT:].rpartition("\n")[2]
    return bool(DENIAL.search(before) or _HEDGE_BEFORE.search(before) or _HEDGE_AFTER.match(after[:CONTEXT]))


def _in_words(text: str) -> Answer | None:
    text = plain(text)
    return Answer(text) if text else None


def _in_digits(text: str) -> str:
    word = re.fullmatch(rf"({'|'.join(_WORDS)})( [a-z]+)?", text)
    return f"{_WORDS.index(word[1])}{word[2] or ''}" if word and word[2] != " of" else text


def _stated_number(text: str) -> Answer | None:
    """Return the first number of a marked answer, or the first after its working."""
    first = _NUMBER.search(text)
    is_working = "=" in text and first and re.search("[a-z]{2}", text[: first.start()])
    explanation = _EXPLANATION.search(text, first.end()) if first and not is_working else None
    rest = text[explanation.start() :] if explanation else ""
    text = _in_digits(text.removesuffix(rest))
    if re.search(r"\d ?,? ?or\b.*=", text):
        return None
    start = max((sign.end() for sign in re.finditer(r"(?<![<>!])=", text)), default=0)
    if not (number := _NUMBER.search(text, start)):
        return Answer(text)
    before, after = text[: number.start()], text[number.end() :]
    if _hedged(before, after + rest):
        return None
    is_whole = re.fullmatch(r"(?:[a-z\s:,'\"(\[}*_~≈+]|\\approx)*", before[start:]) and "sqrt" not in before
    return _valued(number) if is_whole and not _PART_AFTER.match(after) else Answer(text[start:].strip())


def _last_number(text: str) -> Answer | None:
    if not (numbers := list(_NUMBER.finditer(text))):
        return None
    number = numbers[-1]
    before, after = text[max(0, number.start() - CONTEXT) : number.start()], text[number.end() :]
    listed = _LIST_BEFORE.search(before) and not re.match(" [a-z]", after)
    if listed or _hedged(before, after) or _PART_BEFORE.search(before) or _PART_AFTER.match(after):
        return None
    return _valued(number)


def _valued(number: re.Match[str]) -> Answer:
    unit = re.match(r" ?(%|[a-z]*)", number.string[number.end() :][:CONTEXT])
    with suppress(ValueError, ZeroDivisionError):  # Python reads no integer of thousands of digits.
        if number["digits"] is None:
            share = Fraction(int(number["top"] or number["over"]), int(number["bottom"] or number["under"]))
            value = int(number["whole"] or 0) + share
        else:
            power = int(number["exponent"] or number["power"] or 0)
            value = Fraction(number["digits"].replace(",", "")) * Fraction(10) ** power
        return Answer(number[0], -value if number["sign"] else value, unit[1] if unit else "")
    return Answer(number[0])
