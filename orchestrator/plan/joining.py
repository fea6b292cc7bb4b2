"""The place of a role that joins a run which is going on."""

from actors.config import WorkersConfig
from actors.errors import InputError
from orchestrator.plan.placement import Colocation, colocations


def join(among: list[Colocation], role: str, config: WorkersConfig, has_gpus: bool) -> Colocation:
    """A new colocation, or that of its `group`, whose slots have to stay as they are."""
    (own,) = colocations({role: config}, has_gpus)
    shared = next((each for each in among if each.name == own.name), None)
    if shared is None:
        among.append(own)
        return own
    both = Colocation(own.name, shared.needs | own.needs, shared.labels | own.labels)
    if any(getattr(both, key) != getattr(shared, key) for key in ("slot", "labels", "shares_gpus")):
        raise InputError(
            f"{role} would change what {shared.name} has reserved ({shared.describe(1)}), or how "
            "that is shared. Lower its gpus and cpus, or set its group to null"
        )
    shared.needs = both.needs
    return shared
