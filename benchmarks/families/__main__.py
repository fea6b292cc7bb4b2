"""`python -m benchmarks.families [MODEL_TYPE ...]` prints the table of docs/models.md.

It exits 1 if Parley is wrong on any architecture. It needs vLLM's CPU build.
"""

import os
import sys
import warnings
from collections import Counter

import transformers
from transformers.models.auto import modeling_auto

from benchmarks.families.outcome import Outcome, reason
from benchmarks.families.roles import try_roles
from benchmarks.families.sampler import try_sampler
from benchmarks.families.tiny import tiny_family

COLUMNS = ("vLLM", "policy", "reference", "critic", "reward")


def model_types() -> list[str]:
    """Those whose language model, bare or in a multimodal wrapper, vLLM knows by name."""
    from vllm import ModelRegistry

    known = set(ModelRegistry.get_supported_archs())
    classes = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    classes |= modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted(kind for kind, name in classes.items() if name in known)


def outcomes(model_type: str) -> dict[str, Outcome]:
    try:
        folder = tiny_family(model_type)
    except Exception as error:
        return dict.fromkeys(COLUMNS, Outcome("not built", reason(error)))
    roles = try_roles(folder)
    refused = roles["policy"].verdict == "refused"
    return {"vLLM": roles["policy"] if refused else try_sampler(folder)} | roles


def table(found: dict[str, dict[str, Outcome]]) -> str:
    """Architectures with the same outcomes share a row. The commonest come first."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for kind, each in found.items():
        reasons = dict.fromkeys(o.reason.replace("|", "/") for o in each.values() if o.reason)
        verdicts = (each[column].verdict for column in COLUMNS)
        rows.setdefault((*verdicts, " ".join(f"`{r}`" for r in reasons)), []).append(kind)
    counts = Counter(cells[0] for cells, kinds in rows.items() for _ in kinds)
    order = sorted(rows, key=lambda cells: (-counts[cells[0]], cells[0], -len(rows[cells])))
    lines = [
        ("`model_type`", "vLLM", "Policy", "Reference", "Critic", "Reward", "Reason"),
        ("---",) * 7,
        *((", ".join(rows[cells]), *cells) for cells in order),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def main() -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = {}
    for kind in sys.argv[1:] or model_types():
        found[kind] = outcomes(kind)
        print(kind, found[kind]["vLLM"], file=sys.stderr)
    print(table(found))
    print(f"\nWith vLLM: {dict(Counter(each['vLLM'].verdict for each in found.values()))}")
    gaps = [each["vLLM"].gap for each in found.values()]
    print(f"The largest gap of any token in fp32: {max(gaps):.0e}")
    sys.exit(any(o.verdict == "wrong" for each in found.values() for o in each.values()))


if __name__ == "__main__":
    main()
