"""An episode in which the policy calls tools until it answers without a call."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from actors.environments.episode import Episode
from actors.environments.failures import Overran
from actors.environments.users.functions import Result
from actors.rewards.rules.process import LOAD_SECONDS
from actors.types.episode import Answer
from actors.types.transcript import Message, Prompt, Tools

Call = Callable[[str, dict[str, Any]], Awaitable[Result]]


async def converse(
    episode: Episode, prompt: Prompt, tools: Tools, call: Call, stateful: bool
) -> None:
    """`stateful` tools are called in order, and on the last turn too, which may earn a reward."""
    names = [tool["function"]["name"] for tool in tools]

    async def attempt(function: dict[str, Any]) -> Result:
        name, arguments = function.get("name"), function.get("arguments", {})
        if name not in names:
            return Result.error(f"there is no tool {name!r}. The tools are {', '.join(names)}")
        if not isinstance(arguments, dict):
            return Result.error("the arguments need to be a JSON object")
        return await call(str(name), arguments)

    turn = await episode.ask(None, prompt, tools)
    while turn and (turn.answer.message.get("tool_calls") or turn.answer.malformed):
        if episode.out_of_turns and not stateful:
            episode.reach("max_turns")
            return
        functions = [each.get("function", {}) for each in turn.answer.message.get("tool_calls", [])]
        if stateful or len(functions) < 2:
            results = [await attempt(function) for function in functions]
        else:
            results = await _at_once([attempt(function) for function in functions])
        turn = await episode.ask(turn.number, _observed(episode, turn.answer, results), tools)


async def read_schemas(reading: Awaitable[Tools]) -> Tools:
    try:
        async with asyncio.timeout(LOAD_SECONDS):
            return await reading
    except TimeoutError:
        raise Overran(f"reading the tools took over {LOAD_SECONDS:g} s") from None


async def _at_once(calls: list[Awaitable[Result]]) -> list[Result]:
    """All have ended before a failure of one is raised."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def _observed(episode: Episode, answer: Answer, results: list[Result]) -> list[Message]:
    messages = []
    for call, result in zip(answer.message.get("tool_calls", []), results, strict=True):
        name = str(call.get("function", {}).get("name", ""))
        messages.append(Message(role="tool", name=name, content=result.text))
        if "id" in call:
            messages[-1]["tool_call_id"] = call["id"]
    if answer.malformed:
        error = Result.error(f"a tool call could not be read: {answer.malformed}")
        results = [*results, error]
        # Some templates refuse a result that follows no call, and others a user after a result.
        if messages:
            messages[-1]["content"] += f"\n{error.text}"
        else:
            messages.append(Message(role="user", content=error.text))
    episode.counts["tool_calls"] += len(results)
    episode.counts["bad_calls"] += sum(result.failed for result in results)
    return [episode.observe(message) for message in messages]
