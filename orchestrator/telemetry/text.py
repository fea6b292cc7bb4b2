"""What is kept of users', models' and rewarders' text."""

from actors.types.score import Score, as_number

_REASON_CHARACTERS = 2000


def shorten(text: str, limit: int) -> str:
    """Keep both ends: a prompt's question and a response's answer come last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[-limit // 2 :]}"


def reason_of(score: Score) -> str | None:
    """Why a rewarder gave that score, or none."""
    reason = score.error or score.reason
    return shorten(reason, _REASON_CHARACTERS) if reason else None


def logs_of(score: Score) -> dict[str, float]:
    """The numbers that a rule gave beside its score."""
    logged = {key: as_number(n) for key, n in score.counts.items() if key.startswith("logs/")}
    return {key.removeprefix("logs/"): n for key, n in logged.items() if n is not None}
