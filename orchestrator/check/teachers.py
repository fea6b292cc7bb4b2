"""The preflight of teachers: which rows each gets, what it reads, and its server's key."""

import heapq
from collections.abc import Mapping

from actors.bridge.codec import Codec
from actors.rewards import Rewarder
from actors.rewards.columns import missing_columns, prompt_text
from actors.teachers.config import ServedTeacherConfig
from actors.types.transcript import Row
from orchestrator.algorithm.rewards import matches
from orchestrator.check.preflight import Preflight
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples
from orchestrator.data.briefing import Briefing

_MEASURED = 16  # Of the longest reworded prompts, in characters.


def check_teachers(preflight: Preflight, config: TrainConfig, codecs: Mapping[str, Codec]) -> None:
    for name, teacher in config.teachers.items():
        if isinstance(teacher, ServedTeacherConfig):
            _check_server(preflight, f"teachers.{name}", teacher, config.rollout.temperature)
    for key, rows in (("data.train", preflight.train), ("data.eval", preflight.held_out)):
        if not (rows and config.teachers):
            continue
        _check_routes(preflight, key, rows, config)
        for name, teacher in config.teachers.items():
            if teacher.prompt_template and (codec := codecs.get(f"teachers.{name}")):
                with preflight.collecting():
                    briefing = Briefing(f"teachers.{name}", teacher.prompt_template)
                    _measure(preflight, briefing, rows, teacher.where, codec)


def _check_server(
    preflight: Preflight, role: str, teacher: ServedTeacherConfig, temperature: float
) -> None:
    if not preflight.elsewhere:
        unset = Rewarder.check(role, teacher, None)
        preflight.add_problems(*(problem.removeprefix("rewards.") for problem in unset))
    if temperature != 1:
        preflight.warnings.append(
            f"{role}: a server's log-probs are at temperature 1, so the policy learns to match "
            f"them when it samples at rollout.temperature={temperature:g}, and not at 1."
        )


def _check_routes(preflight: Preflight, key: str, rows: Examples[Row], config: TrainConfig) -> None:
    filters = {f"teachers.{name}.where": each.where for name, each in config.teachers.items()}
    for setting, where in filters.items():
        if missing := missing_columns(setting, where, rows.columns):
            preflight.add_problems(*missing)
        elif not any(matches(where, row) for row in rows):
            preflight.warnings.append(
                f"{setting}: it matches no row of {key}. Values are compared as text."
            )
    if config.has_reward or not all(filters.values()):
        return
    untaught = [row.name for row in rows if not any(matches(w, row) for w in filters.values())]
    if untaught:
        found = (
            f"{key}: {len(untaught)} of {len(rows)} rows pass no teacher's `where`, and there is "
            f"no reward, so they teach nothing (first in {untaught[0]})."
        )
        useless = key == "data.train" and len(untaught) == len(rows)
        (preflight.add_problems if useless else preflight.warnings.append)(found)


def _measure(
    preflight: Preflight,
    briefing: Briefing,
    rows: Examples[Row],
    where: Mapping[str, object],
    codec: Codec,
) -> None:
    """Rewording every row finds the one that lacks a column."""
    prompts = ((briefing.prompt(r.prompt, r), r.tools) for r in rows if matches(where, r))
    longest = heapq.nlargest(_MEASURED, prompts, key=lambda each: len(prompt_text(each[0])))
    found = preflight.roles[codec.vocabulary.role]
    lengths = [codec.prompt_length(*each) for each in longest]
    found.reworded_prompt = max([*lengths, found.reworded_prompt])
