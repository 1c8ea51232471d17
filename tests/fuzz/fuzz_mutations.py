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


def mutated(data, seeds, rng):
    """`data` with one change. Pieces of the `seeds` may be put in."""
    change = rng.choice([_value, _value, _value, _line, _token, _token, _repeat, _byte])
    return change(data or b" ", rng.choice(seeds), rng)


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _value(data, other, rng):
    lines, odd = data.split(b"\n"), rng.choice(VALUES)
    if not (fit := [i for i, line in enumerate(lines) if line.startswith((b"{", b"[{")) or b"=" in line]):
        return _token(data, odd.encode(), rng)
    i = rng.choice(fit)
    old, lines[i] = lines[i], lines[i].partition(b"=")[0] + b"=" + odd.encode()
    with suppress(ValueError, RecursionError, IndexError):
        holder, key = rng.choice(list(_places(record := json.loads(old))))
        holder[key] = _HOLE
        lines[i] = json.dumps(record).replace(f'"{_HOLE}"', odd).encode()
    return b"\n".join(lines)


def _line(data, other, rng):
    lines = data.split(b"\n")
    i = rng.randint(1, len(lines))
    lines[i : i + rng.randrange(2)] = [rng.choice(other.split(b"\n"))] * rng.randrange(2)
    return b"\n".join(lines)


def _token(data, other, rng):
    tokens = TOKEN.findall(data)
    new = [
        rng.choice(TOKEN.findall(other)),
        rng.choice(VALUES).encode(),
        b"",
        "\ud800".encode(errors="surrogatepass"),
    ]
    tokens[rng.randrange(len(tokens))] = rng.choices(new, [4, 3, 2, 1])[0]
    return b"".join(tokens)


def _repeat(data, other, rng):
    """As a model does that is stuck. It finds deep recursion, and patterns that take for ever."""
    tokens = TOKEN.findall(data)
    i = rng.randrange(len(tokens))
    piece = b"".join(tokens[i : i + rng.randint(1, 4)])
    tokens.insert(i, piece * min(rng.choice([1, 30, DEEP, 5000]), 20_000 // len(piece)))
    return b"".join(tokens)


def _byte(data, other, rng):
    i = rng.randrange(len(data))
    return data[:i] + rng.choice([b"", rng.randbytes(1) + data[i + 1 :]])
