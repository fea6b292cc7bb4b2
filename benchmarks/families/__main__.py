"""`python -m benchmarks.families [MODEL_TYPE ...]` prints the table of docs/models.md.

It exits 1 if Parley is wrong on any architecture. It needs vLLM's CPU build.
"""

import os
import sys
import warnings

import transformers
from transformers.models.auto import modeling_auto

from benchmarks.families.roles import try_roles
from benchmarks.families.sampler import try_sampler
from benchmarks.families.tiny import tiny_family


def model_types() -> list[str]:
    """Those whose language model, bare or in a multimodal wrapper, vLLM knows by name."""
    from vllm import ModelRegistry

    known = set(ModelRegistry.get_supported_archs())
    classes = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    classes |= modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted(kind for kind, name in classes.items() if name in known)


def outcomes(model_type: str) -> dict[str, str]:
    try:
        folder = tiny_family(model_type)
    except Exception as error:
        return {"model": f"not built: {type(error).__name__}: {' '.join(str(error).split())[:200]}"}
    roles = try_roles(folder)
    refused = roles["policy"].startswith("refused")
    return {"vLLM": roles["policy"] if refused else try_sampler(folder)} | roles


def main() -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    wrong = False
    for kind in sys.argv[1:] or model_types():
        found = outcomes(kind)
        wrong |= any(outcome.startswith("wrong") for outcome in found.values())
        print(f"{kind}: {found}", flush=True)
    sys.exit(wrong)


if __name__ == "__main__":
    main()
