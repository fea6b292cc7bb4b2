"""Holding the real prompts against every role's template and context."""

import heapq
from collections.abc import Mapping

from actors.bridge import Prompt, Row
from actors.bridge.codec import Codec
from actors.errors import InputError
from orchestrator.check.findings import Findings
from orchestrator.check.rows import some
from orchestrator.data import DataConfig, Examples

_MEASURED = 64  # The longest prompts by size, which each role's tokenizer gets to see.


def check_prompts(
    findings: Findings, key: str, rows: Examples[Row], codecs: Mapping[str, Codec], data: DataConfig
) -> Examples[Row]:
    """Returns the rows to use."""
    budget, policy = findings.max_prompt_tokens, codecs["policy"]
    markup: dict[tuple[str, ...], int | None] = {}
    largest: list[tuple[int, int, Prompt]] = []
    overlong: dict[int, str] = {}
    for position, row in enumerate(rows):
        prompt = row.prompt
        turns = () if isinstance(prompt, str) else tuple(turn["role"] for turn in prompt)
        if turns not in markup:
            sound = _renders(findings, row, codecs)
            markup[turns] = policy.prompt_length(_emptied(prompt)) if sound else None
        if (overhead := markup[turns]) is None:
            continue
        texts = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
        size = sum(len(text.encode(errors="replace")) for text in texts)
        keep = heapq.heappushpop if len(largest) == _MEASURED else heapq.heappush
        keep(largest, (size, position, prompt))
        # A token is at least a byte, which spares most rows of a large file the tokenizer.
        if size + overhead > budget and (length := policy.prompt_length(prompt)) > budget:
            overlong[position] = f"{row.name} ({length})"
    for role, codec in codecs.items():
        found = findings.roles[role]
        lengths = [codec.prompt_length(prompt) for _, _, prompt in largest]
        found.longest_prompt = max([*lengths, found.longest_prompt or 0])
    if not overlong:
        return rows
    summary = (
        f"{key}: {len(overlong)} of {len(rows)} prompts are longer than {budget} tokens once "
        f"templated: {some(list(overlong.values()))}"
    )
    if data.overlong == "fail" or (data.overlong == "drop" and len(overlong) == len(rows)):
        advice = "cut" if len(overlong) == len(rows) else "drop or cut"
        findings.add_problems(
            f"{summary}. Set data.overlong to {advice}, or raise data.max_prompt_tokens if the "
            "policy's context has room."
        )
        return rows
    findings.warnings.append(
        f"{summary}. They are {'cut' if data.overlong == 'cut' else 'dropped'}."
    )
    return rows.without(overlong) if data.overlong == "drop" else rows


def _emptied(prompt: Prompt) -> Prompt:
    """Little but what the template adds."""
    return "a" if isinstance(prompt, str) else [{**turn, "content": "a"} for turn in prompt]


def _renders(findings: Findings, row: Row, codecs: Mapping[str, Codec]) -> bool:
    """Templates object to the order of turns, so one prompt stands for all of its shape."""
    sound = True
    for codec in codecs.values():
        try:
            codec.check(row.prompt)
        except InputError as error:
            sound = False
            if not any(problem.startswith(str(error)) for problem in findings.problems):
                findings.add_problems(f"{error} (first in {row.name})")
    return sound
