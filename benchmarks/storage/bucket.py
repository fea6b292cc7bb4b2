"""The S3 server, and how the run that it holds compares with an undisturbed one."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import load

from tests.runs import Run, largest_difference
from tests.s3 import S3Server

_OF_THE_MACHINE = re.compile(r"^(time|speed|idle|memory)/|seconds$")


@contextmanager
def serving(scratch: Path) -> Iterator[S3Server]:
    """This process, and those that it starts, know no other endpoint and no other keys."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with S3Server(scratch) as s3:
        os.environ.update(s3.environment)
        yield s3


def compare(s3: S3Server, undisturbed: Run) -> None:
    stored = s3.objects("run/")
    metrics, samples = (
        [json.loads(line) for line in stored[f"{name}.jsonl"].splitlines()]
        for name in ("metrics", "samples")
    )
    assert [line["step"] for line in metrics] == undisturbed.column("step")
    assert [(s["step"], s["prompt"], s["response"]) for s in samples] == undisturbed.responses()
    gaps = [
        (abs(line[key] - value), key)
        for line, expected in zip(metrics, undisturbed.lines("metrics"), strict=True)
        for key, value in expected.items()
        if value is not None and not _OF_THE_MACHINE.search(key)
    ]
    weights = largest_difference(load(stored["policy/model.safetensors"]), undisturbed.weights())
    folders = {key.split("/")[0] for key in s3.objects("run/checkpoints/")}
    print(f"all {len(metrics)} steps stand once, with the same {len(samples)} samples")
    print(f"largest difference in {len(gaps):,} metrics: {max(gaps)[0]:.2g} ({max(gaps)[1]})")
    print(f"largest difference in a weight: {weights:.2g}")
    print(f"left: {len(folders)} checkpoint folders, {s3.unfinished_uploads()} unfinished uploads")
