"""The built-in rules. They see the response alone, so an example in the prompt earns nothing."""

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NoReturn

_FINAL_MARK = "####"
"""What stands between a worked solution and its answer, in GSM8K and the data modelled on it."""


def exact_match(
    response: str, label: Any, *, pattern: str | None = None, ignore_case: bool = False
) -> float:
    """1 if the response, or the last match of `pattern` in it, is the label or one of a list."""
    accepted = [answer.strip() for answer in _answers(label)]
    if pattern is not None:
        matches = list(re.finditer(pattern, response, re.IGNORECASE if ignore_case else 0))
        if not matches:
            return 0.0
        response = matches[-1].group(1 if matches[-1].re.groups else 0) or ""
    if ignore_case:
        return float(response.strip().casefold() in map(str.casefold, accepted))
    return float(response.strip() in accepted)


def regex(response: str, *, pattern: str) -> float:
    """1 if `pattern` is found anywhere in the response."""
    return float(re.search(pattern, response) is not None)


def length(response: str, *, target: int | None = None, words: bool = False) -> float:
    """The length in characters or words. With a `target`, minus the distance from it."""
    size = len(response.split() if words else response)
    return float(size if target is None else -abs(size - target))


def valid_json(response: str, *, keys: list[str] | None = None) -> float:
    """1 if the whole response is JSON. With `keys`, it must be an object that has them all."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        value = json.loads(response, parse_constant=refuse)
    except (ValueError, RecursionError):
        return 0.0
    return float(not keys or (isinstance(value, dict) and all(key in value for key in keys)))


def math_answer(response: str, label: Any) -> float:
    """1 if math-verify finds the response's final answer equal to the label or one of a list."""
    from math_verify import parse, verify

    def read(answer: str) -> Any:
        # Bare LaTeX is only recognised between delimiters.
        return parse(answer if "$" in answer else f"${answer}$")

    # math-verify does not know the mark, and would take a number from the working before it.
    expected = [read(text.rpartition(_FINAL_MARK)[2].strip()) for text in _answers(label)]
    if not all(expected):
        raise ValueError(f"math-verify cannot read the label {label!r}")
    _, marked, final = response.rpartition(_FINAL_MARK)
    # In a response the mark may also open a Markdown heading, which has words or text below it.
    is_answer = marked and len(final.split()) == 1 and re.search(r"\d", final)
    found = read(final.strip().strip("*").rstrip(".")) if is_answer else parse(response)
    return float(any(verify(answer, found) for answer in expected))


def _answers(label: Any) -> list[str]:
    answers = [each for each in (label if isinstance(label, list) else [label]) if not _blank(each)]
    if not answers:
        raise ValueError("the row has no label. Set label_key to the column of expected answers")
    # str(0.00001) is "1e-05", which as mathematics is e - 5.
    return [f"{Decimal(str(each)):f}" if isinstance(each, float) else str(each) for each in answers]


def _blank(answer: Any) -> bool:
    """A gap as JSON, pandas and a table write it. As an answer, it would reward saying nothing."""
    if isinstance(answer, float):
        return math.isnan(answer)
    return answer is None or not str(answer).strip()


RULES: dict[str, Callable[..., float]] = {
    "exact_match": exact_match,
    "regex": regex,
    "length": length,
    "json": valid_json,
    "math": math_answer,
}
NEED_LABEL = {name for name, rule in RULES.items() if "label" in inspect.signature(rule).parameters}


def args_problem(name: str, args: Mapping[str, Any]) -> str | None:
    """What is wrong with `args` for this built-in rule."""
    parameters = inspect.signature(RULES[name]).parameters.values()
    options = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
    if unknown := sorted(args.keys() - options.keys()):
        return f"{name} does not take {unknown}. It takes {list(options)}"
    for key, option in options.items():
        if key not in args and option.default is option.empty:
            return f"{name} needs {key!r}"
    for key, value in args.items():
        expected = {"pattern": str, "target": int, "keys": list}.get(key, bool)
        if value is not options[key].default and not isinstance(value, expected):
            return f"{key} must be of type {expected.__name__}, not {value!r}"
    try:
        re.compile(args.get("pattern") or "")
    except re.error as error:
        return f"pattern {args['pattern']!r} is not a regular expression: {error}"
    return None
