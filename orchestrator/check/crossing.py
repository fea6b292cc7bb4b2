"""`parley bridge`: one text, encoded by every role."""

from rich.console import Console

from actors.bridge import ContextOverflow, PolicyCodec, ReferenceCodec, Row
from actors.errors import InputError
from orchestrator.check import side_by_side
from orchestrator.check.findings import Findings
from orchestrator.check.ppo import role_codecs
from orchestrator.config.schema import TrainConfig


def show_crossing(console: Console, config: TrainConfig, prompt: str, text: str) -> None:
    findings = Findings(config)
    codecs = role_codecs(findings, config)
    if findings.problems:
        raise InputError.listing(findings.problems)
    policy = codecs["policy"]
    assert isinstance(policy, PolicyCodec)
    transcript = policy.from_text(Row(prompt, name="--prompt"), text)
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
