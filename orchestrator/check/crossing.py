"""`parley bridge`: one text or one conversation, encoded by every role."""

import json
from itertools import islice
from pathlib import Path

from rich.console import Console

from actors.bridge import (
    ContextOverflow,
    CriticCodec,
    Message,
    PolicyCodec,
    ReferenceCodec,
    Row,
    ScorerCodec,
    Tokens,
    Transcript,
)
from actors.bridge.codec import Codec
from actors.bridge.markup import Markup
from actors.bridge.messages import BadMessage, read_message, read_tools
from actors.errors import InputError
from orchestrator.check import side_by_side
from orchestrator.check.ppo import role_codecs
from orchestrator.check.preflight import Preflight
from orchestrator.config.data import DataConfig
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Prompting, load_prompts
from orchestrator.data.fields import Fields
from orchestrator.data.records import BadRow
from orchestrator.data.shapes import as_prompt


def show_crossing(
    console: Console, config: TrainConfig, prompt: str | None, text: str, number: int | None = None
) -> None:
    policy, codecs = _codecs(config)
    prompting = Prompting.of(config.data, Markup(policy.vocabulary, config.policy))
    if number and prompt is not None:
        raise InputError("--prompt and --row both give the prompt. Leave one out.")
    if number or (prompt is None and prompting.template):
        row = _training_row(config.data, prompting, number or 1)
    else:
        row = _typed_row(prompt or "", prompting)
    for codec in codecs.values():
        codec.check(row.prompt, row.tools)
    _show(console, policy.from_text(row, text, config.data.max_prompt_tokens), codecs)


def show_episode(console: Console, config: TrainConfig, path: str) -> None:
    """Each of the assistant's messages in the file is a turn of the policy."""
    row, messages = _conversation(path)
    policy, codecs = _codecs(config)
    for codec in codecs.values():
        codec.check(row.prompt, row.tools)
        codec.check_episode(row.tools)
    _show(console, policy.from_messages(row, messages), codecs)


def _codecs(config: TrainConfig) -> tuple[PolicyCodec, dict[str, Codec]]:
    preflight = Preflight(config)
    codecs = role_codecs(preflight, config)
    if preflight.problems:
        raise InputError.listing(preflight.problems)
    assert isinstance(codecs["policy"], PolicyCodec)
    return codecs["policy"], codecs


def _show(console: Console, transcript: Transcript, codecs: dict[str, Codec]) -> None:
    try:
        views = {role: (c.vocabulary, _sequences(c, transcript)) for role, c in codecs.items()}
    except ContextOverflow as overflow:
        raise InputError(f"{overflow}. Try a shorter text.") from None
    side_by_side.show(console, transcript, views)


def _sequences(codec: Codec, transcript: Transcript) -> list[Tokens]:
    if isinstance(codec, ScorerCodec):
        return [codec.encode(transcript)]
    if isinstance(codec, ReferenceCodec):
        return codec.sequences(transcript)[0]
    assert isinstance(codec, PolicyCodec | CriticCodec)
    return codec.sequences(transcript)


def _conversation(path: str) -> tuple[Row, list[Message]]:
    """The prompt, and the messages from the first answer on."""
    form = "Give a JSON file with a list of messages, or an object with `messages` and `tools`."
    try:
        given = json.loads(Path(path).read_bytes())
        given = given if isinstance(given, dict) else {"messages": given}
        if not isinstance(listed := given.get("messages"), list):
            raise BadMessage("it has no list of messages")
        messages = [read_message(each, f"message {n}") for n, each in enumerate(listed, 1)]
        tools = read_tools(given.get("tools") or [], "'tools'")
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"--messages: cannot read {path}: {error}. {form}") from None
    first = next((n for n, each in enumerate(messages) if each["role"] == "assistant"), 0)
    if not first:
        raise InputError(f"--messages: {path} needs a prompt, and then an assistant's message.")
    return Row(messages[:first], name=path, tools=tools), messages[first:]


def _training_row(data: DataConfig, prompting: Prompting, number: int) -> Row:
    rows = load_prompts(data.train, data.prompt_key, prompting=prompting)
    if number > len(rows):
        raise InputError(f"--row: {number} is past the end of data.train, which has {len(rows)}.")
    return next(islice(rows, number - 1, None))


def _typed_row(prompt: str, prompting: Prompting) -> Row:
    """The text stands for the prompt's column, or for the one that the template reads."""
    column, *others = prompting.columns or ["prompt"]
    if others:
        raise InputError(
            f"--prompt: data.prompt_template reads the columns {prompting.columns}, "
            "and one text cannot fill them. Pick a row of data.train with --row."
        )
    fields = Fields({column: prompt}, "--prompt", column)
    try:
        return as_prompt(fields, prompting) if prompt.strip() else prompting.row(fields, prompt)
    except (BadRow, BadMessage) as problem:
        raise InputError(f"--prompt: {problem}") from None
