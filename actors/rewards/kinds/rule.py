"""A Python function as a rewarder. It runs in a child process, under a deadline."""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from actors.errors import RunError
from actors.rewards.columns import missing_label
from actors.rewards.rewarder import Rewarder, RewarderConfig, scoring_error
from actors.rewards.rules import builtin, source
from actors.rewards.rules.calls import Call
from actors.rewards.rules.inline import InlineRule
from actors.rewards.rules.process import RuleProcess, Stopped
from actors.rewards.rules.signatures import SIGNATURES, Rule
from actors.settings import REQUIRED, bounded, local_file
from actors.types.score import Score
from actors.types.transcript import Transcript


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

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.function in builtin.RULES and self.signature != "parley":
            yield f"signature: the built-in rule {self.function} takes none. Remove it"


class RuleRewarder(Rewarder):
    Config = RuleConfig
    config: RuleConfig

    def __init__(self, name: str, config: RuleConfig, inline: bool = False) -> None:
        """With `inline` the rule runs in the calling thread, without a deadline, for debugging."""
        super().__init__(name, config)
        rule = Rule(config.function, config.signature, config.args, config.label_key)
        role = f"rewards.{name}"
        self.rule = InlineRule(role, rule) if inline else RuleProcess(role, rule, config.deadline)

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
        if not transcripts:
            return []
        samples = tuple(range(len(transcripts)))
        batched = SIGNATURES[self.config.signature].batched
        scores: dict[int, Score] = {}
        restarts: Counter[int] = Counter()
        # A call is the samples that the function gets at once, and a round is the calls that the
        # child gets at once. Whatever fails in company runs again alone, to find the sample.
        rounds: deque[list[Call]] = deque([[samples] if batched else [(i,) for i in samples]])
        while rounds:
            calls = rounds.popleft()
            try:
                for call, result in self.rule.run(calls, transcripts):
                    self.report_progress()
                    if not isinstance(result, str):
                        scores.update(zip(call, result, strict=True))
                    elif len(call) == 1:
                        scores[call[0]] = Score(error=result)
                    else:
                        rounds.append([(i,) for i in call])
            except Stopped as stop:
                self.report_progress()
                suspects = [i for call in stop.running for i in call]
                restarts[(suspects or calls[0])[0]] += 1
                if len(suspects) == 1:
                    scores[suspects[0]] = self._blame(transcripts[suspects[0]], stop)
                elif suspects:
                    rounds.extend([(i,)] for i in suspects)
                elif restarts[calls[0][0]] > 2:
                    raise RunError(f"rewards.{self.name}: between calls, {stop}") from None
                waiting = {i for later in rounds for call in later for i in call} | scores.keys()
                if rest := [call for call in calls if call[0] not in waiting]:
                    rounds.append(rest)
        for i, count in restarts.items():
            scores[i] = replace(scores[i], counts={**scores[i].counts, "restarts": count})
        return [scores[i] for i in samples]

    def _blame(self, transcript: Transcript, stop: Stopped) -> Score:
        if self.config.on_error == "fail":
            # The run ends either way, so do not sit out the deadlines of the other samples.
            raise scoring_error(self.name, transcript.row, str(stop)) from None
        return Score(error=str(stop))

    def close(self) -> None:
        self.rule.stop()
