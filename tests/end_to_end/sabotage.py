"""`python -m tests.end_to_end.sabotage ARGS` is `parley ARGS` in one process, with engines that
miss weights.

`WITHHOLD="1 PATTERN"` keeps the tensors whose names match from the engine, from version 1 on.
"""

import os
import re
import sys

from actors.weight_sync.receiver import WeightReceiver, Weights
from orchestrator.cli import main


def deprived(first, pattern, replay):
    """What stands in for `WeightReceiver.receive`. To `replay` old values hides that any miss."""
    genuine, earlier = WeightReceiver.receive, {}

    def passing(tensors, version):
        for name, tensor in tensors:
            if version < first or not re.search(pattern, name):
                earlier[name] = tensor.clone()
                yield name, tensor
            elif replay:
                yield name, earlier[name]

    def receive(receiver, version, needs_base):
        weights = genuine(receiver, version, needs_base)
        # Only vLLM can miss a tensor, and it reads those of a checkpoint.
        tensors = weights.base if replay else weights.as_saved(merge=False)
        return Weights({}, passing(tensors, version), architecture=None)

    return receive


if __name__ == "__main__":
    first, pattern = os.environ["WITHHOLD"].split()
    WeightReceiver.receive = deprived(int(first), pattern, replay=False)
    sys.argv.append("run.in_process=true")
    main()
