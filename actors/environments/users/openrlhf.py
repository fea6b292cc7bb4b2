"""What a class that was written for OpenRLHF needs in order to run without it."""

import re
import sys
from importlib.util import find_spec
from types import ModuleType

_MARKUP = re.compile(
    r"(<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</?s>|<(?:start|end)_of_turn>|\[/?INST\]"
    r"|^(?:Human|User|Assistant):)",
    re.MULTILINE,
)
_ROLE = re.compile(r"\A(?:user|tool|assistant|model)(?:\n|\Z)")
_BASES = ("AgentInstanceBase", "AgentExecutorBase", "MultiTurnAgentExecutor")


def without_markup(feedback: str) -> str:
    """The text between the markup that opens the user's turn and that which opens the policy's.

    OpenRLHF tokenizes feedback as it is, so its authors write one model's markup by hand. Here
    each role's own template does that. Markup further inside stays, as plain text.
    """
    pieces = _MARKUP.split(feedback)  # Text at the even places, and markup at the odd ones.
    if len(pieces) == 1:
        return feedback
    bare = [pieces[0], *(_ROLE.sub("", piece) for piece in pieces[2::2])]
    said = [index for index, text in enumerate(bare) if text.strip() not in ("", "<think>")]
    if not said:
        return ""
    return "".join([bare[said[0]], *pieces[2 * said[0] + 1 : 2 * said[-1] + 1]]).strip()


def stand_in_for_package() -> None:
    """Such a file imports base classes, which hold nothing that its environment needs."""
    if find_spec("openrlhf"):
        return
    for name in ("openrlhf", "openrlhf.utils", "openrlhf.utils.agent"):
        sys.modules[name] = module = ModuleType(name)
    vars(module).update({name: type(name, (), {}) for name in _BASES})
