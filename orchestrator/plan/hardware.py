"""A cluster as people name it, such as `2x8xH100`."""

import math
import re

from actors.errors import InputError
from orchestrator.plan.placement import ACCELERATOR, Node

GPUS = {
    name: mib * 2**20
    for name, mib in {
        "A10G": 23028,
        "L4": 23034,
        "A100-40GB": 40960,
        "L40S": 46068,
        "H100": 81559,
        "A100-80GB": 81920,
        "H200": 143771,
        "B200": 183359,
    }.items()
}
"""The bytes that a program gets, smallest first. They are fewer than the data sheet's."""
_ALIASES = {
    "A10": "A10G",
    "A10G-24GB": "A10G",
    "L4-24GB": "L4",
    "L40": "L40S",
    "L40S-48GB": "L40S",
    "H100-80GB": "H100",
    "H200-141GB": "H200",
    "B200-180GB": "B200",
}
_MOST_GPUS = 4096
_COUNTS = re.compile(r"(?:(\d{1,6})[X*\N{MULTIPLICATION SIGN}] ?)?" * 2 + "(.*)", re.ASCII)
_FORM = re.compile(r"-(SXM\d?|PCIE|HBM\dE?)\b")  # It does not change a kind's memory.
_SIZED = re.compile(r"(?:([A-Z][A-Z\d-]*)-)?(\d{1,4}(?:\.\d+)?)-?(GIB|GB|G)", re.ASCII)
_MEMORY = re.compile(r"(\d{1,6}(?:\.\d+)?) ?([GT])(I)?B?", re.ASCII)


def parse_cluster(text: str, host: str | None = None) -> list[Node]:
    """Its nodes have as many cores as the roles want. Without `host`, their memory is unknown."""
    tidy = re.sub(r"(?<=\d) (?=[X*\N{MULTIPLICATION SIGN}])", "", " ".join(text.upper().split()))
    counts = _COUNTS.fullmatch(tidy)
    assert counts is not None
    *_, nodes, gpus = 1, 1, *(int(count) for count in counts.groups()[:2] if count)
    kind = _kind(_FORM.sub("", re.sub("[ _]", "-", counts[3])))
    if kind is None or not 0 < nodes * gpus <= _MOST_GPUS:
        raise InputError(
            f"--cluster: cannot read {text!r}. Write NODESxGPUSxKIND, as in 2x8xH100, for 1 to "
            f"{_MOST_GPUS} GPUs. The kind is one of {', '.join(GPUS)}, or a size such as 24GB "
            "or RTX4090-24GB"
        )
    name, size = kind
    labels = {ACCELERATOR: name} if name else {}
    free = {"GPU": gpus, "CPU": math.inf} | ({} if host is None else {"memory": _memory(host)})
    return [Node(f"node {number + 1}", labels, free, size) for number in range(nodes)]


def _memory(text: str) -> float:
    size = _MEMORY.fullmatch(text.strip().upper())
    if not size or not float(size[1]):
        raise InputError(f"--host-memory: cannot read {text!r}. Write a size such as 512GiB or 2TB")
    return float(size[1]) * math.pow(1024 if size[3] else 1000, {"G": 3, "T": 4}[size[2]])


def _kind(text: str) -> tuple[str | None, float] | None:
    """Ray's name for it, and its bytes."""
    sized = _SIZED.fullmatch(text)
    if sized and sized[1] and sized[3] != "GIB":
        text = f"{sized[1]}-{sized[2]}GB"
    if (known := _ALIASES.get(text, text)) in GPUS:
        return text.partition("-")[0], GPUS[known]
    if sized and float(sized[2]):
        return sized[1], float(sized[2]) * (2**30 if sized[3] == "GIB" else 10**9)
    return None
