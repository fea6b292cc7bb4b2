"""Agents on OpenAI's client. The column `agent` chooses one."""

import asyncio
import json
from pathlib import Path

import openai

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


async def run(prompt, base_url, api_key, agent, **columns):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        return await globals()[agent](client, [user(prompt)], **columns)


def user(text):
    return {"role": "user", "content": text}


async def chat(client, messages, **settings):
    reply = await client.chat.completions.create(model="any", messages=messages, **settings)
    return reply.choices[0].message


async def adds(client, messages):
    while (said := await chat(client, messages, tools=[ADD], temperature=0)).tool_calls:
        messages.append(said)
        for call in said.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
    return float(said.content)


async def streams(client, messages):
    settings = {"model": "any", "tools": [ADD], "stream_options": {"include_usage": True}}
    async with client.chat.completions.stream(messages=messages, **settings) as stream:
        said = (await stream.get_final_completion()).choices[0]
    assert said.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": said.message.tool_calls[0].id, "content": "3"}
    messages += [said.message.model_dump(), result]
    stream = await client.chat.completions.create(
        messages=messages, stream=True, max_tokens=5, **settings
    )
    *parts, last = [chunk async for chunk in stream]
    text = "".join(part.choices[0].delta.content or "" for part in parts)
    return float(text) + last.usage.total_tokens


async def reformats(client, messages):
    said = await chat(client, messages)
    parts = [{"type": "text", "text": said.content.strip()}]
    await chat(client, [*messages, {"role": "assistant", "content": parts}, user("More.")])
    await chat(client, [*messages, {"role": "assistant", "content": "In short."}, user("More.")])
    return 1


async def branches(client, messages):
    messages += [await chat(client, messages), user("Twice.")]
    both = await asyncio.gather(chat(client, messages), chat(client, messages))
    await chat(client, [*messages, max(both, key=lambda said: said.content), user("You.")])
    return 1


async def resamples(client, messages):
    return len({(await chat(client, messages)).content for _ in range(2)})


async def retries(client, messages):
    return float((await chat(client.with_options(max_retries=9), messages, timeout=0.4)).content)


async def retries_by_hand(client, messages):
    try:
        said = await chat(client.with_options(max_retries=0), messages, timeout=0.2)
    except openai.APITimeoutError:
        await asyncio.sleep(0.5)
        said = await chat(client, messages)
    return float(said.content)


async def stops(client, messages):
    said = await chat(client, messages, stop=["Observation:"])
    await chat(client, [*messages, said, user("More.")])
    return len(said.content)


async def rambles(client, messages, catches):
    try:
        while True:
            messages += [await chat(client, messages), user("More.")]
    except openai.BadRequestError as error:
        if catches and error.code == "context_length_exceeded":
            return 0.5
        raise


async def statuses(client, messages, keys):
    """Of the requests that are refused. `keys` is a file with an earlier episode's key."""

    async def status(client, messages, **settings):
        try:
            await chat(client, messages, **settings)
        except openai.APIStatusError as error:
            return error.status_code

    if not Path(keys).exists():
        Path(keys).write_text(client.api_key)
    else:
        assert await status(client.with_options(api_key=Path(keys).read_text()), messages) == 401
        image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
        for bad in ([], [user(image)], [{"content": "x"}]):
            assert await status(client, bad) == 400
        for settings in ({"n": 2}, {"max_tokens": 0}, {"stop": 3}, {"tools": [3]}):
            assert await status(client, messages, **settings) == 400
        assert await status(client, [user("x" * 9 * 2**20)]) == 413
    assert await status(client, messages) is None
    return 1


async def idles(client, messages):
    return 1


async def forgets(client, messages):
    await chat(client, messages)


async def hangs(client, messages, log):
    await chat(client, messages)
    try:
        await asyncio.sleep(600)
    finally:
        Path(log).touch()
