"""A Python function as a rewarder. It runs in a child process, under a deadline."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal

from actors.rewards.columns import missing_label
from actors.rewards.rewarder import RewarderConfig, scoring_error
from actors.rewards.rules import builtin, source
from actors.rewards.rules.inline import InlineRule
from actors.rewards.rules.signatures import SIGNATURES, Rule
from actors.rewards.rules.supervisor import Blamed, Supervisor
from actors.rewards.streaming import Batch, Split, StreamingRewarder, batches
from actors.settings import REQUIRED, bounded, local_file
from actors.types.score import Score
from actors.types.transcript import Transcript

_PIPELINED = 16


@dataclass(kw_only=True)
class RuleConfig(RewarderConfig):
    """A function of yours, or a built-in one."""

    kind: str = "rule"
    """The kind of rewarder."""
    function: str = local_file(REQUIRED)
    """`file.py:name`, `module:name`, or `exact_match`, `regex`, `length`, `json` or `math`."""
    signature: Literal["parley", "openrlhf", "verl", "trl"] = "parley"
    """The tool that the function was written for."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further keyword arguments for the function."""
    label_key: str = "label"
    """Column with the expected answer. Without it, `reward_model.ground_truth` serves."""
    deadline: float = bounded(60.0, above=0)
    """Seconds that one call of the function may take."""
    concurrency: int = bounded(1024, at_least=1)
    """Calls of an async function that each worker has under way at once."""

    @property
    def batched(self) -> bool:
        return SIGNATURES[self.signature].batched

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.function in builtin.RULES and self.signature != "parley":
            yield f"signature: the built-in rule {self.function} takes none. Remove it"


class RuleRewarder(StreamingRewarder):
    Config = RuleConfig
    config: RuleConfig

    def __init__(self, name: str, config: RuleConfig, inline: bool = False) -> None:
        """With `inline` the rule runs in the calling thread, without a deadline, for debugging."""
        super().__init__(name, config)
        rule = Rule(
            config.function,
            config.signature,
            config.args,
            config.label_key,
            config.deadline,
            config.concurrency,
        )
        role = f"rewards.{name}"
        self.rule = (
            InlineRule(role, rule) if inline else Supervisor(role, rule, self.report_progress)
        )
        self._overlaps = isinstance(self.rule, Supervisor) and self.rule.is_async

    @classmethod
    def check(cls, name: str, config: RuleConfig, columns: Collection[str] | None) -> list[str]:
        role = f"rewards.{name}"
        problems = super().check(name, config, columns)
        if config.function in builtin.RULES:
            if problem := builtin.args_problem(config.function, config.args):
                problems.append(f"{role}.args: {problem}")
        elif problem := source.problem(config.function):
            problems.append(f"{role}.function: {problem}")
        if config.function in builtin.NEED_LABEL or config.label_key != RuleConfig.label_key:
            problems += missing_label(f"{role}.label_key", config.label_key, columns)
        return problems

    def score(self, transcripts: Sequence[Transcript]) -> list[Score]:
        if isinstance(self.rule, InlineRule):
            return self.rule.score(transcripts)
        return super().score(transcripts)

    @property
    def slots(self) -> int:
        if self._overlaps:
            return self.config.concurrency
        # A call that waits in the child's pipe saves a round trip, but no other worker can take it.
        return 1 if self.config.batched or self.config.workers > 1 else _PIPELINED

    def calls(self, samples: Batch) -> list[Batch]:
        if not self.config.batched:
            return batches(samples, 1)
        if not self._overlaps:
            return [samples]
        groups = groupby(samples, lambda key: (key.step, key.group))
        return [{key: samples[key] for key in keys} for _, keys in groups]

    async def score_call(self, transcripts: list[Transcript]) -> list[Score] | Split:
        assert isinstance(self.rule, Supervisor)
        result = await self.rule.call(transcripts)
        counts = {"restarts": restarts} if (restarts := self.rule.take_restarts()) else {}
        if isinstance(result, list):
            return [replace(result[0], counts={**result[0].counts, **counts}), *result[1:]]
        if len(transcripts) > 1:  # What fails in company runs again alone, to find the sample.
            return Split(1, counts)
        if not isinstance(result, Blamed):
            return [Score(error=result, counts=counts)]
        if self.config.on_error == "fail":
            # The run ends either way, so do not sit out the deadlines of the other samples.
            raise scoring_error(f"rewards.{self.name}", transcripts[0].row, result.reason)
        return [Score(error=result.reason, counts=counts)]

    async def release(self) -> None:
        if isinstance(self.rule, Supervisor):
            await self.rule.stop()

    def close(self) -> None:
        if isinstance(self.rule, InlineRule):
            self.rule.stop()
        else:
            super().close()
