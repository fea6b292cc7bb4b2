"""Which name a mistyped one stands for. A wrong guess is worse than none: `epochs` is not `eps`."""

import difflib
from collections.abc import Collection

_LEAST_ALIKE = 0.8
_SHORTEST_STEM = 4


def meant(typed: str, names: Collection[str]) -> list[str]:
    """The names that differ from `typed` by a slip, or are its short or long form. Best first."""
    word = typed.lower().replace("-", "_").removeprefix("num_").removeprefix("n_")
    initials = "".join(part[:1] for part in word.split("_"))  # learning_rate is lr
    found = [
        *(name for name in names if name in (word, initials) or sorted(name) == sorted(word)),
        *difflib.get_close_matches(word, names, len(names) or 1, _LEAST_ALIKE),
        *(name for name in names if len(word) >= _SHORTEST_STEM and name.startswith(word)),
    ]
    opposite = f"max{word[3:]}" if word.startswith("min") else None
    return [name for name in dict.fromkeys(found) if name != opposite]
