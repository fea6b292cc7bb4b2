"""What a teacher reads in place of the policy's prompt."""

from dataclasses import replace

from actors.errors import InputError
from actors.types.transcript import Cue, Prompt, Row, Transcript
from orchestrator.data.prompting import PromptTemplate
from orchestrator.data.records import BadRow


class Briefing:
    """A teacher's `prompt_template`, which rewords the user's last message before the response."""

    def __init__(self, role: str, text: str) -> None:
        self._role, self._text = role, text
        try:
            self._template = PromptTemplate(text)
        except InputError as error:
            raise self._error(error) from None

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """It goes to the teacher's workers, and a compiled template does not pickle."""
        return Briefing, (self._role, self._text)

    def prompt(self, prompt: Prompt, row: Row) -> Prompt:
        return self._reworded(prompt, self._last_of_user(prompt, row), row)

    def transcript(self, transcript: Transcript) -> Transcript:
        """The same turns, in which each sequence that holds the task has it reworded.

        The task is the first turn's last message of the user. Later ones are observations.
        """
        turns, row = list(transcript.turns), transcript.row
        at_first = self._last_of_user(turns[0].prompt, row)
        task = _of_user(turns[0].prompt)[at_first]
        for index, turn in enumerate(turns):
            places = [place for place, text in _of_user(turn.prompt).items() if text == task]
            if turn.after is None and places:
                nearest = min(places, key=lambda place: abs(place - at_first))
                cue = Cue(self._reworded(turn.prompt, nearest, row), turn.tools)
                turns[index] = replace(turn, cue=cue)
        return replace(turns[-1], earlier=tuple(turns[:-1]))

    def _last_of_user(self, prompt: Prompt, row: Row) -> int:
        if not (places := _of_user(prompt)):
            raise self._error(f"data.prompt_template: {row.name} has no user's message to reword")
        return max(places)

    def _reworded(self, prompt: Prompt, place: int, row: Row) -> Prompt:
        if isinstance(prompt, str):
            return self._render(prompt, row)
        reworded, message = list(prompt), prompt[place]
        reworded[place] = {**message, "content": self._render(message["content"], row)}
        return reworded

    def _render(self, text: str, row: Row) -> str:
        try:
            return self._template.render({**row.columns, "prompt": text})
        except BadRow as problem:
            raise self._error(f"{problem} (in {row.name})") from None

    def _error(self, problem: object) -> InputError:
        return InputError(str(problem).replace("data.", f"{self._role}.", 1))


def _of_user(prompt: Prompt) -> dict[int, str]:
    """The user's texts, by their places among the messages."""
    if isinstance(prompt, str):
        return {0: prompt}
    return {place: each["content"] for place, each in enumerate(prompt) if each["role"] == "user"}
