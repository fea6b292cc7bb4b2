"""OpenRLHF's query: a conversation as one text, in chat markup and with its end token."""

import re
from contextlib import suppress

from actors.bridge.chat import Chat
from actors.bridge.markup import Markup
from actors.bridge.messages import BadMessage, history
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.types.transcript import Prompt, Transcript

_USUAL_END = (
    r"(?i:</s>|<turn\|>|<[|\uff5c]?"
    r"(eos|eot(_id)?|eom_id|pad|im_end|end.?of.?(text|turn|sentence)(_token)?)[|\uff5c]?>"
    r"|<\|(end|return)\|>)"
)
"""Not every tag, since an answer may well end in `</answer>` or `<|end_of_solution|>`."""
_ZERO_WIDTH_SPACE = "\u200b"


class QueryWriter:
    """For OpenRLHF's reward server, which tokenizes a query as it stands."""

    def __init__(self, role: str, config: TextConfig) -> None:
        vocabulary = Vocabulary.load(role, config)
        self._chat, self._segmenter = Chat(vocabulary, config), vocabulary.segmenter

    def write(self, transcript: Transcript) -> tuple[str, str]:
        """The query, and the prompt that it starts with."""
        prompt, tools = self._chat.arrange(history(transcript)), transcript.tools
        query = self._chat.spoken(prompt, transcript.message, tools)
        return self._plain(query), self._plain(self._chat.opening(prompt, tools))

    def _plain(self, sealed: str) -> str:
        """The server would take text that only spells a control token for the token itself."""
        return self._segmenter.unseal(self._segmenter.break_up(sealed, _ZERO_WIDTH_SPACE))


class QueryReader:
    """For OpenRLHF's trainer. The usual end tokens are known by name, and a policy adds its own."""

    def __init__(self, policy: TextConfig | None = None) -> None:
        self._markup: Markup | None = None
        self._end = re.compile(_USUAL_END)
        if policy:
            vocabulary = Vocabulary.load("policy", policy)
            tokenizer, self._markup = vocabulary.tokenizer, Markup(vocabulary, policy)
            terminator = vocabulary.segmenter.unseal(Chat(vocabulary, policy).terminator)
            ends = tokenizer.convert_ids_to_tokens(list(vocabulary.end_ids))
            known = filter(None, (terminator, *ends, tokenizer.pad_token))
            self._end = re.compile("|".join([*map(re.escape, known), _USUAL_END]))

    def prompt(self, text: str) -> Prompt:
        """As messages where that can be done, so that no rewarder's template wraps it again."""
        if self._markup and self._markup.holds(text):
            with suppress(BadMessage):
                return self._markup.read(text)
        return text

    def answer(self, response: str) -> str:
        """Without the end token and the padding after it."""
        stop = len(response)
        for token in reversed(list(self._end.finditer(response))):
            if response[token.end() : stop].strip():
                break
            stop = token.start()
        return response[:stop]
