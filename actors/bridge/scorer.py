"""A reward model's side: the conversation exactly as that model would be given it alone."""

from actors.bridge.codec import Codec, Fitted
from actors.bridge.continuation import OBSERVATION
from actors.bridge.cutting import shorten
from actors.bridge.ids import common_length, drop_oldest, join
from actors.bridge.messages import as_dialogue, history, whole_turn, with_calls_as_text
from actors.bridge.template import QUESTION
from actors.errors import InputError
from actors.types.transcript import Ints, Message, Prompt, Tokens, Tools, Transcript

_ANSWER: Message = {"role": "assistant", "content": "answer"}


class ScorerCodec(Codec):
    def check(self, prompt: Prompt, tools: Tools = ()) -> None:
        before, reply = self._whole(prompt, _ANSWER, tools)
        self._chat.opening(before, tools)
        self._chat.exchange(before, reply, tools)

    def _writes(self, turn: Message, observed: Message, tools: Tools) -> bool:
        text = self._chat.exchange(*self._whole([QUESTION, turn, observed], _ANSWER, tools), tools)
        # A template may be made to show the response alone.
        return OBSERVATION in text or QUESTION["content"] not in text

    def encode(self, transcript: Transcript) -> Tokens:
        """One read, at the last position. Only what precedes the last turn is ever cut."""
        prompt, reply, tools = history(transcript), transcript.message, transcript.tools
        try:
            return self._encode(transcript, prompt, reply, tools)
        except InputError:
            if not (transcript.cue or (transcript.fingerprint and "tool_calls" in reply)):
                raise  # The data is at fault.
        # No check can foresee what a policy does, such as two calls where a template takes one.
        asked = transcript.observed if isinstance(prompt, str) else prompt
        return self._encode(transcript, as_dialogue(asked, tools), with_calls_as_text(reply), ())

    def _encode(
        self, transcript: Transcript, conversation: Prompt, reply: Message, tools: Tools
    ) -> Tokens:
        context = self.vocabulary.context
        kept, reply = self._whole(conversation, reply, tools)
        ids = self._exchange_ids(kept, reply, tools)
        cut = len(ids) > context
        if cut and not isinstance(kept, str):
            kept = shorten(kept, lambda t: len(self._exchange_ids(t, reply, tools)) <= context)
            ids = self._exchange_ids(kept, reply, tools)
        # The last token of the prompt may have merged with the start of the response.
        split = common_length(ids[:-1], self._opening_ids(kept, tools))
        if (excess := len(ids) - context) > 0:
            needed = len(ids if self._chat.templated else self._exchange_ids("", reply, ()))
            if needed > context:
                raise self._overflow(transcript.row.name, needed)
            ids, split = drop_oldest(ids, context, keep=len(self._before)), max(split - excess, 0)
        prompt = Fitted(ids[:split], cut, kept)
        return self._tokens(prompt, ids[split:], [len(ids) - 1], transcript.response)

    def _whole(self, prompt: Prompt, reply: Message, tools: Tools) -> tuple[Prompt, Message]:
        """What precedes the assistant's turn, and all of that turn."""
        before, reply = whole_turn(self._chat.arrange(prompt), reply)
        if not isinstance(before, str):
            self._chat.require_whole([*before, self._chat.writable(reply)], tools)
        return before, reply

    def _exchange_ids(self, arranged: Prompt, reply: Message, tools: Tools) -> Ints:
        ids = self._segmenter.encode(self._chat.exchange(arranged, reply, tools))
        # The template or the terminator may have written what the tokenizer would add.
        if ids[len(ids) - len(self._after) :].tolist() != self._after:
            ids = join(ids, self._after)
        ids = self._with_start(ids)
        return ids if len(ids) else self._opening_ids(arranged, tools)
