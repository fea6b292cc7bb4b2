"""`python -m tests.end_to_end.sabotage ARGS` is `parley ARGS`, with engines that miss weights.

`WITHHOLD="1 PATTERN"` keeps the tensors whose names match from the engine, from version 1 on.
With `REPLAY=1` it gets their earlier values in their place, so that nothing seems to be missing.
"""

import os
import re

from actors.roles.rollout import Rollout
from actors.weight_sync.receiver import WeightReceiver
from orchestrator import launch
from orchestrator.cli import main


class Deprived(Rollout):
    def __init__(self, *args, **kwargs):
        first, pattern = os.environ["WITHHOLD"].split()
        genuine, earlier = WeightReceiver.tensors, {}

        def tensors(receiver, version, **options):
            for name, tensor in genuine(receiver, version, **options):
                if version < int(first) or not re.search(pattern, name):
                    earlier[name] = tensor.clone()
                    yield name, tensor
                elif os.environ.get("REPLAY"):
                    yield name, earlier[name]

        WeightReceiver.tensors = tensors
        super().__init__(*args, **kwargs)


async def run(*arguments, genuine=launch.run):
    from dataclasses import replace

    from orchestrator.ppo import roles

    engine, *others = roles.cast(arguments[0].config, arguments[0])
    roles.cast = lambda *_: [replace(engine, path="tests.end_to_end.sabotage:Deprived"), *others]
    await genuine(*arguments)


if __name__ == "__main__":
    launch.run = run
    main()
