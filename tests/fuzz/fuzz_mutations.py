"""Changes that know a little of JSON and TOML, and so get further into a parser than flipped bits do."""

import json
import re
from contextlib import suppress

DEEP = 1200
VALUES = [
    *("null", "true", "false", "0", "-1", "0.5", "1e308", "-1e308", "1e-320", "1e999", "NaN", "nan", "inf"),
    *(str(2**63), str(10**400), "9" * 5000, "0x" + "f" * 5000, "1979-05-27", "07:32:00"),
    *(
        '""',
        '" "',
        '"["',
        '"{\\"a\\": 1}"',
        '"\\ud800"',
        '"\\u0000"',
        '"\\n"',
        '"\\r"',
        '"²"',
        '"~nobody0/a.py:A"',
    ),
    *(f'"{"a" * 300}"', f'"{"9" * 5000}"', f'"{"[" * DEEP}"', '"a.b"', '"a:b"', '"."'),
    *("[]", "[[]]", "[null]", "[1]", '["a"]', "{}", '{"a": {}}', "{a = 1}"),
    *("[" * depth + "]" * depth for depth in (300, DEEP)),
    *('{"a":' * depth + "1" + "}" * depth for depth in (300, DEEP)),
]
TOKEN = re.compile(rb'"(?:[^"\\\n]|\\.)*"|</?\w+>|[\w.-]+|.', re.DOTALL)
_HOLE = "<hole>"


def mutated(data, seeds, draw):
    """`data` with one change. Pieces of the `seeds` may be put in."""
    change = draw.choice([_value, _value, _value, _line, _token, _token, _repeat, _byte])
    return change(data or b" ", draw.choice(seeds), draw)


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _value(data, other, draw):
    lines, odd = data.split(b"\n"), draw.choice(VALUES)
    if not (fit := [at for at, line in enumerate(lines) if line.startswith((b"{", b"[{")) or b"=" in line]):
        return _token(data, odd.encode(), draw)
    at = draw.choice(fit)
    old, lines[at] = lines[at], lines[at].partition(b"=")[0] + b"=" + odd.encode()
    with suppress(ValueError, RecursionError, IndexError):
        holder, key = draw.choice(list(_places(record := json.loads(old))))
        holder[key] = _HOLE
        lines[at] = json.dumps(record).replace(f'"{_HOLE}"', odd).encode()
    return b"\n".join(lines)


def _line(data, other, draw):
    lines = data.split(b"\n")
    at = draw.randint(1, len(lines))
    lines[at : at + draw.randrange(2)] = [draw.choice(other.split(b"\n"))] * draw.randrange(2)
    return b"\n".join(lines)


def _token(data, other, draw):
    tokens = TOKEN.findall(data)
    new = [
        draw.choice(TOKEN.findall(other)),
        draw.choice(VALUES).encode(),
        b"",
        "\ud800".encode(errors="surrogatepass"),
    ]
    tokens[draw.randrange(len(tokens))] = draw.choices(new, [4, 3, 2, 1])[0]
    return b"".join(tokens)


def _repeat(data, other, draw):
    """As a model does that is stuck. It finds deep recursion, and patterns that take for ever."""
    tokens = TOKEN.findall(data)
    at = draw.randrange(len(tokens))
    piece = b"".join(tokens[at : at + draw.randint(1, 4)])
    tokens.insert(at, piece * min(draw.choice([1, 30, DEEP, 5000]), 20_000 // len(piece)))
    return b"".join(tokens)


def _byte(data, other, draw):
    at = draw.randrange(len(data))
    return data[:at] + draw.choice([b"", draw.randbytes(1) + data[at + 1 :]])
