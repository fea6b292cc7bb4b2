"""Seeded damage to files and to parsed values, for fuzzing the readers."""

import os
import random

ROUNDS = int(os.environ.get("PARLEY_FUZZ", 1))
"""Multiplies the number of cases."""
_BYTES = [
    *(b"\0", b"\0" * 64, b"\xff", b"\n", b"\r", b"\t", b" ", b'"', b"'", b"\\", b",", b":", b"-"),
    *(b"[", b"]", b"{", b"}", b"${", b"&a ", b"*a", b"!!", b"? ", b"#", b"~", b"null", b"1e999"),
    *(b"\\ud800", b"[" * 2000, b"9" * 5000),
]
VALUES = [
    *(None, True, 0, -1, 2.5, 10**400, float("nan"), float("inf"), "", " ", "a", "\0", "\ud800"),
    *("~nobody-here/a", "a" * 300, "${a}", "${", "{{", "???", [], [[]], [None], ["a"], [1, 2]),
    *({}, {"a": None}, {"a": {"b": 1}}, [{}], [{"role": "user"}], [{"role": 1, "content": []}]),
]


def seeds(count):
    return (random.Random(seed) for seed in range(count * ROUNDS))


def torn(data, rng):
    """With a stretch lost, repeated or overwritten, or with its end cut off."""
    start = rng.randrange(len(data) + 1)
    stop = min(start + rng.choice([0, 1, 1, 8, 200]), len(data))
    middle = rng.choice([b"", data[start:stop] * 2, rng.randbytes(1), *rng.sample(_BYTES, 4)])
    return data[:start] + middle + (b"" if rng.random() < 0.1 else data[stop:])


def mistyped(value, rng):
    """With one part, at any depth, missing or of another type."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.05:
        return rng.choice(VALUES)
    changed = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del changed[key]
    else:
        changed[key] = mistyped(value[key], rng)
    return changed
