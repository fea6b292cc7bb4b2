"""What a teacher reads in place of the policy's prompt."""

from dataclasses import replace

from actors.errors import InputError
from actors.types.transcript import Cue, Prompt, Row, Transcript
from orchestrator.data.prompting import PromptTemplate
from orchestrator.data.records import BadRow


class Briefing:
    """A teacher's `prompt_template`, which rewords the user's last message before the response."""

    def __init__(self, role: str, text: str) -> None:
        self._role = role
        try:
            self._template = PromptTemplate(text)
        except InputError as error:
            raise self._error(error) from None

    def prompt(self, prompt: Prompt, row: Row) -> Prompt:
        if isinstance(prompt, str):
            return self._render(prompt, row)
        users = [place for place, message in enumerate(prompt) if message["role"] == "user"]
        if not users:
            raise self._error(f"data.prompt_template: {row.name} has no user's message to reword")
        reworded, last = list(prompt), prompt[users[-1]]
        reworded[users[-1]] = {**last, "content": self._render(last["content"], row)}
        return reworded

    def transcript(self, transcript: Transcript) -> Transcript:
        """The same turns, in which each sequence starts from the reworded prompt."""
        turns = [
            replace(turn, cue=Cue(self.prompt(turn.prompt, turn.row), turn.tools))
            if turn.after is None
            else turn
            for turn in transcript.turns
        ]
        return replace(turns[-1], earlier=tuple(turns[:-1]))

    def _render(self, text: str, row: Row) -> str:
        try:
            return self._template.render({**row.columns, "prompt": text})
        except BadRow as problem:
            raise self._error(f"{problem} (in {row.name})") from None

    def _error(self, problem: object) -> InputError:
        return InputError(str(problem).replace("data.", f"{self._role}.", 1))
