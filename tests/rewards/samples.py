"""Transcripts and rewarders in few words."""

import contextlib
import subprocess
import sys
from pathlib import Path

from actors.rewards import rewarder_class
from actors.types.transcript import Row, Transcript

REPOSITORY = Path(__file__).parents[2]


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
