"""`parley bridge`: one text, encoded by every role."""

from itertools import islice

from rich.console import Console

from actors.bridge import ContextOverflow, PolicyCodec, ReferenceCodec, Row
from actors.bridge.markup import Markup
from actors.bridge.messages import BadMessage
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
    preflight = Preflight(config)
    codecs = role_codecs(preflight, config)
    if preflight.problems:
        raise InputError.listing(preflight.problems)
    policy = codecs["policy"]
    assert isinstance(policy, PolicyCodec)
    prompting = Prompting.of(config.data, Markup(policy.vocabulary, config.policy))
    if number and prompt is not None:
        raise InputError("--prompt and --row both give the prompt. Leave one out.")
    if number or (prompt is None and prompting.template):
        row = _training_row(config.data, prompting, number or 1)
    else:
        row = _typed_row(prompt or "", prompting)
    for codec in codecs.values():
        codec.check(row.prompt, row.tools)
    transcript = policy.from_text(row, text, config.data.max_prompt_tokens)
    views = {}
    for role, codec in codecs.items():
        try:
            encoded = codec.encode(transcript)  # type: ignore[attr-defined]
        except ContextOverflow as overflow:
            raise InputError(f"{overflow}. Try a shorter text.") from None
        views[role] = (
            codec.vocabulary,
            encoded[0] if isinstance(codec, ReferenceCodec) else encoded,
        )
    side_by_side.show(console, transcript, views)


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
