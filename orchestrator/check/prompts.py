"""Holding the real prompts against every role's template and context."""

import heapq
import re
from collections.abc import Hashable, Iterable, Mapping

from actors.bridge import Prompt, Row, Vocabulary
from actors.bridge.codec import Codec
from actors.bridge.messages import BadMessage, is_prefilled, read_tools, tools_as_text
from actors.bridge.omissions import outline
from actors.config import TextConfig
from actors.errors import InputError
from orchestrator.check.preflight import Preflight
from orchestrator.check.rows import some
from orchestrator.config.data import DataConfig
from orchestrator.data import Examples
from orchestrator.data.limits import size_of

_MEASURED = 64  # The longest prompts by size, which each role's tokenizer gets to see.
_UNREAD_BYTES = 4 * 2**20  # About a million tokens, which would take a gigabyte to count.


def check_prompts(
    preflight: Preflight,
    key: str,
    rows: Examples[Row],
    codecs: Mapping[str, Codec],
    data: DataConfig,
) -> Examples[Row]:
    """Returns the rows to use."""
    budget, policy = preflight.max_prompt_tokens, codecs["policy"]
    markup: dict[Hashable, int | None] = {}
    largest: list[tuple[int, int, Row]] = []
    overlong: dict[int, str] = {}
    prefilled: list[str] = []
    for position, row in enumerate(rows):
        prompt, tools = row.prompt, row.tools
        size = size_of(prompt) + size_of(tools_as_text(tools))
        if size > _UNREAD_BYTES and data.overlong != "cut":
            overlong[position] = f"{row.name} ({size / 2**20:.1f} MiB)"
            continue
        shape = (() if isinstance(prompt, str) else outline(prompt), bool(tools))
        if shape not in markup:
            sound = _renders(preflight, row, codecs)
            markup[shape] = policy.prompt_length(_emptied(prompt), tools) if sound else None
        if (overhead := markup[shape]) is None:
            continue
        prefilled += [row.name] * is_prefilled(prompt)
        keep = heapq.heappushpop if len(largest) == _MEASURED else heapq.heappush
        keep(largest, (size, position, row))
        # A token is at least a byte, which spares most rows of a large file the tokenizer.
        # That does not hold for tools, which a template writes in its own way, or fails on.
        if tools or any(turn.calls for turn in shape[0]):
            if not _renders(preflight, row, codecs):
                markup[shape] = None
                continue
        elif size + overhead <= budget:
            continue
        if (length := policy.prompt_length(prompt, tools)) > budget:
            overlong[position] = f"{row.name} ({length})"
            if tools and data.overlong == "cut":
                _require_room_for_tools(key, row, policy, budget)
    for role, codec in codecs.items():
        found = preflight.roles[role]
        with preflight.collecting():
            lengths = [codec.prompt_length(row.prompt, row.tools) for _, _, row in largest]
            found.longest_prompt = max([*lengths, found.longest_prompt or 0])
    if "tools" in rows.columns:
        check_tools(preflight, key, rows)
    if prefilled:
        preflight.warnings.append(
            f"{key}: {len(prefilled)} of {len(rows)} prompts end with an assistant turn, which "
            f"the policy will continue: {some(prefilled)}"
        )
    if not overlong:
        return rows
    summary = (
        f"{key}: {len(overlong)} of {len(rows)} prompts are longer than {budget} tokens once "
        f"templated: {some(list(overlong.values()))}"
    )
    if data.overlong == "fail" or (data.overlong == "drop" and len(overlong) == len(rows)):
        advice = "cut" if len(overlong) == len(rows) else "drop or cut"
        preflight.add_problems(
            f"{summary}. Set data.overlong to {advice}, or raise data.max_prompt_tokens if the "
            "policy's context has room."
        )
        return rows
    preflight.warnings.append(
        f"{summary}. They are {'cut' if data.overlong == 'cut' else 'dropped'}."
    )
    return rows.without(overlong) if data.overlong == "drop" else rows


def check_template_args(preflight: Preflight, vocabulary: Vocabulary, config: TextConfig) -> None:
    """Jinja ignores a variable that it does not use, and so a misspelt one."""
    template, role = str(vocabulary.tokenizer.chat_template or ""), vocabulary.role
    key = "template_args" if role == "model" else f"{role}.template_args"
    for name, value in config.template_args.items():
        if isinstance(value, str) and value.lower() in ("true", "false"):
            preflight.warnings.append(
                f"{key}.{name}: {value!r} is text, which a template does not take for "
                f"{value.lower()}. Remove the quotes."
            )
        if not re.search(rf"\b{re.escape(name)}\b", template):
            preflight.warnings.append(f"{key}: the chat template does not use {name!r}.")


def check_tools(preflight: Preflight, key: str, rows: Iterable[Row]) -> None:
    """Say why a `tools` column does not reach the chat template, for the first such row."""
    for row in rows:
        try:
            read_tools(row.columns.get("tools") or [], "'tools'")
        except BadMessage as problem:
            preflight.warnings.append(
                f"{key}: {row.name}: {problem}. It is taken for an ordinary column, which the "
                "chat template does not get. For tools, give a list of function schemas."
            )
            return


def _require_room_for_tools(key: str, row: Row, policy: Codec, budget: int) -> None:
    if (least := policy.prompt_length("a", row.tools)) > budget:
        raise InputError(
            f"{key}: the tools of {row.name} alone take {least} of the prompt's {budget} tokens, "
            "and tools are never cut. Set data.overlong to drop, or raise data.max_prompt_tokens."
        )


def _emptied(prompt: Prompt) -> Prompt:
    """Little but what the template adds."""
    return "a" if isinstance(prompt, str) else [{**turn, "content": "a"} for turn in prompt]


def _renders(preflight: Preflight, row: Row, codecs: Mapping[str, Codec]) -> bool:
    """Templates object to the order of turns, so one prompt stands for all of its shape."""
    sound = True
    for codec in codecs.values():
        try:
            codec.check(row.prompt, row.tools)
        except InputError as error:
            sound = False
            if not any(problem.startswith(str(error)) for problem in preflight.problems):
                preflight.add_problems(f"{error} (first in {row.name})")
    return sound
