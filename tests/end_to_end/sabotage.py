"""`python -m tests.end_to_end.sabotage ARGS` is `parley ARGS`, but from its second sync on, the
engine takes the weights and throws them away.
"""

from actors.rollout.role import Rollout
from orchestrator import launch
from orchestrator.cli import main


class Deaf(Rollout):
    def receive(self, version):
        if version == 0:
            super().receive(version)
        else:
            list(self.engine._receiver.tensors(version))
            self.version = version


async def run(*arguments, genuine=launch.run):
    from dataclasses import replace

    from orchestrator.ppo import roles

    engine, *others = roles.cast(arguments[0].config, arguments[0])
    roles.cast = lambda *_: [replace(engine, path="tests.end_to_end.sabotage:Deaf"), *others]
    await genuine(*arguments)


if __name__ == "__main__":
    launch.run = run
    main()
