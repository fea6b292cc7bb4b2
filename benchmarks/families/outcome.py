"""How the trial of one architecture in one role ended."""

import re
import textwrap
from typing import Literal, NamedTuple

Verdict = Literal[
    "works", "works in bf16", "refused", "cannot run", "differs", "wrong", "not built"
]


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str = ""
    gap: float = 0.0
    """The largest log-prob gap of any token, of a sampler that works in fp32."""


def reason(error: Exception) -> str:
    """An error's first sentence, or else the line that raised it in another process."""
    message = " ".join(str(error).split()).replace("`", "")
    message = re.sub(r"'/\S*'", "the model", message.split("Value error, ")[-1])
    lines = re.findall(r"^    (assert .*)", str(error.__cause__), re.MULTILINE)
    text = re.split(r"\. | \[type=", message)[0] or "".join(lines[-1:]) or type(error).__name__
    return textwrap.shorten(text, 120, placeholder="...")
