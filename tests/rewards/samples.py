"""Transcripts and rewarders in few words."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

from actors.rewards import rewarder_class
from actors.types.trajectory import Key
from actors.types.transcript import Row, Transcript

REPOSITORY = Path(__file__).parents[2]


class Episode(Transcript):
    """Only what a rewarder may read of one."""

    messages = [  # noqa: RUF012
        {"role": ["user", "assistant"][i % 2], "content": text}
        for i, text in enumerate(["Guess.", "3", "Higher.", "7"])
    ]


def sample(response, prompt="Q: ", name="a sample", finish="eos", **columns):
    return Transcript(Row(prompt, columns, name), response.encode(), finish)


def samples(*responses):
    return [sample(response, name=f"row {i}") for i, response in enumerate(responses)]


def config(kind, **settings):
    return rewarder_class(kind).Config(**settings)


def rewarder(kind, **settings):
    return contextlib.closing(rewarder_class(kind)("it", config(kind, **settings)))


def score(kind, transcripts, **settings):
    with rewarder(kind, **settings) as opened:
        return opened.score(transcripts)


def keyed(*responses, step=1, group=0):
    return {Key(step, group, i): each for i, each in enumerate(samples(*responses))}


def streamed(opened, count, new=None, epoch=0):
    """Hand over samples, and collect the next scores, in the order of their keys."""
    scores, give_up = dict(opened.exchange(epoch, new or {}).scores), time.monotonic() + 30
    while len(scores) < count:
        assert time.monotonic() < give_up
        scores |= opened.exchange(epoch, {}).scores
    return dict(sorted(scores.items()))


def values(scores):
    assert [each.error for each in scores if each.error] == []
    return [each.value for each in scores]


def problems(kind, columns=None, **settings):
    made = config(kind, **settings)
    return "\n".join([*made.problems(), *rewarder_class(kind).check("it", made, columns)])


@contextlib.contextmanager
def python(code, *arguments):
    """A Python process that does not outlive the block."""
    command = [sys.executable, "-c", code, *arguments]
    with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
