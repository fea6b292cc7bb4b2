"""`python -m tests.end_to_end.sabotage ARGS` is `parley ARGS` in one process, with engines that
miss weights.

`WITHHOLD="1 PATTERN"` keeps the tensors whose names match from the engine, from version 1 on.
"""

import os
import re
import sys

from actors.weight_sync.receiver import WeightReceiver
from orchestrator.cli import main


def deprived(first, pattern, replay):
    """What stands in for `WeightReceiver.tensors`. To `replay` old values hides that any miss."""
    genuine, earlier = WeightReceiver.tensors, {}

    def tensors(receiver, version, **options):
        for name, tensor in genuine(receiver, version, **options):
            if version < first or not re.search(pattern, name):
                earlier[name] = tensor.clone()
                yield name, tensor
            elif replay:
                yield name, earlier[name]

    return tensors


if __name__ == "__main__":
    first, pattern = os.environ["WITHHOLD"].split()
    WeightReceiver.tensors = deprived(int(first), pattern, replay=False)
    sys.argv.append("run.in_process=true")
    main()
