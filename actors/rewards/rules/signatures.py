"""Each tool's way of calling a reward function, and of reading what it returns."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actors.rewards.columns import completion, context, label, prompt_text, response_parts
from actors.rewards.rules import builtin, source
from actors.types.score import Score, as_number
from actors.types.transcript import Transcript

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ResultError(Exception):
    """A function or a server does not keep to its convention."""


@dataclass(frozen=True)
class Rule:
    """What the child process needs in order to load and call a function."""

    function: str
    signature: str
    args: Mapping[str, Any]
    label_key: str
    deadline: float
    concurrency: int


@dataclass(frozen=True)
class Signature:
    arguments: Callable[[Sequence[Transcript], str], Arguments]
    read: Callable[[Any, int], list[Score]]
    batched: bool


def _parley_arguments(batch: Sequence[Transcript], label_key: str) -> Arguments:
    (sample,) = batch
    return (sample.row.given_prompt, sample.text), {**sample.row.columns, **response_parts(sample)}


def _builtin_arguments(batch: Sequence[Transcript], label_key: str) -> Arguments:
    (sample,) = batch
    return (sample.text,), {"label": label(sample.row, label_key)}


def _verl_arguments(batch: Sequence[Transcript], label_key: str) -> Arguments:
    (sample,) = batch
    return (), {
        "data_source": sample.row.columns.get("data_source"),
        "solution_str": sample.text,
        "ground_truth": label(sample.row, label_key),
        "extra_info": sample.row.columns.get("extra_info") or {},
    }


def openrlhf_arguments(batch: Sequence[Transcript], label_key: str) -> Arguments:
    """Queries, prompts and labels. OpenRLHF's label for a row without one is empty text."""
    prompts = [prompt_text(context(sample)) for sample in batch]
    queries = [prompt + sample.text for prompt, sample in zip(prompts, batch, strict=True)]
    return (queries, prompts, [label(sample.row, label_key, "") for sample in batch]), {}


def _trl_arguments(batch: Sequence[Transcript], label_key: str) -> Arguments:
    keys = {key for sample in batch for key in sample.row.columns}
    return (), {key: [sample.row.columns.get(key) for sample in batch] for key in keys} | {
        "prompts": [sample.row.given_prompt for sample in batch],
        "completions": [
            sample.text if isinstance(sample.row.given_prompt, str) else completion(sample)
            for sample in batch
        ],
        "completion_ids": [sample.action_ids.tolist() for sample in batch],
    }


def _read_one(result: Any, count: int) -> list[Score]:
    if not isinstance(result, Mapping):
        return [Score.of(result)]
    if "score" not in result:
        raise ResultError(f"the result has the keys {list(result)}, and needs 'score'")
    others = {key: value for key, value in result.items() if key != "score"}
    return [Score.of(result["score"], _logs(others), _reason(others))]


def read_openrlhf(result: Any, count: int) -> list[Score]:
    """The scores in `{"rewards": ..., "scores": ..., "extra_logs": ...}`, or in a bare list."""
    if not isinstance(result, Mapping):
        result = {"rewards": result}
    if "rewards" not in result:
        raise ResultError(f"the result has the keys {list(result)!r:.200}, and needs 'rewards'")
    extra = result.get("extra_logs")
    logs = {"scores": result.get("scores"), **(extra if isinstance(extra, Mapping) else {})}
    spread = {
        key: values if len(values := _as_list(found)) == count else [found] * count
        for key, found in logs.items()
    }
    rewards = _one_each(result["rewards"], count)
    extras = ({key: values[i] for key, values in spread.items()} for i in range(count))
    return [
        Score.of(reward, _logs(extra), _reason(extra))
        for reward, extra in zip(rewards, extras, strict=True)
    ]


def _read_trl(result: Any, count: int) -> list[Score]:
    values = _one_each(result, count)
    return [Score() if value is None else _read_one(value, 1)[0] for value in values]


def _as_list(found: Any) -> list[Any]:
    if hasattr(found, "tolist"):
        found = found.tolist()
    return list(found) if isinstance(found, list | tuple) else [found]


def _one_each(found: Any, count: int) -> list[Any]:
    if found is None:
        raise ResultError("got None instead of a list of scores")
    if len(values := _as_list(found)) != count:
        raise ResultError(f"got {len(values)} scores for {count} samples")
    return values


def _logs(found: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {f"logs/{key}": as_number(value) for key, value in found.items()}
    return {key: number for key, number in numbers.items() if number is not None}


def _reason(found: Mapping[Any, Any]) -> str | None:
    """The texts beside a score, each under its key unless that is `reason`."""
    texts = {key: value for key, value in found.items() if isinstance(value, str) and value}
    lines = (text if key == "reason" else f"{key}: {text}" for key, text in texts.items())
    return "\n".join(lines) or None


SIGNATURES = {
    "parley": Signature(_parley_arguments, _read_one, batched=False),
    "verl": Signature(_verl_arguments, _read_one, batched=False),
    "openrlhf": Signature(openrlhf_arguments, read_openrlhf, batched=True),
    "trl": Signature(_trl_arguments, _read_trl, batched=True),
}
_BUILTIN = Signature(_builtin_arguments, _read_one, batched=False)


class BoundRule:
    """A loaded function, with the convention that it follows."""

    def __init__(self, rule: Rule) -> None:
        built_in = builtin.RULES.get(rule.function)
        self.rule = rule
        self.function = built_in or source.load(rule.function)
        self.signature = _BUILTIN if built_in else SIGNATURES[rule.signature]
        self.is_async = inspect.iscoroutinefunction(self.function)
        self.read = self.signature.read
        parameters = inspect.signature(self.function).parameters.values()
        self.names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
        self.takes_all = len(self.names) < len(parameters)
        self.required = [
            each.name
            for each in parameters
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]

    def call(self, batch: Sequence[Transcript]) -> Any:
        """Call the function, with only those of the offered keywords that it takes."""
        positional, offered = self.signature.arguments(batch, self.rule.label_key)
        if "messages" in self.names:  # Not for `**columns`, where it would hide the data's own.
            conversations = [sample.messages for sample in batch]
            offered["messages"] = conversations if self.signature.batched else conversations[0]
        filled = self.names[: len(positional)]
        keywords = {
            key: value
            for key, value in offered.items()
            if key not in filled and (self.takes_all or key in self.names)
        }
        try:
            return self.function(*positional, **{**keywords, **self.rule.args})
        except TypeError as error:
            given = {*filled, *keywords, *self.rule.args}
            missing = [name for name in self.required if name not in given]
            if not missing or repr(missing[0]) not in str(error):  # A decorator may supply some.
                raise
            raise ResultError(
                f"its argument {missing[0]!r} is neither a column nor in `args`. "
                f"It is offered {sorted(offered)}"
            ) from None
