"""The question of a prompt: its text, or its last message from the user."""

from actors.types.transcript import Message, Prompt


def as_messages(prompt: Prompt) -> list[Message]:
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


def question(prompt: Prompt) -> str:
    asked = (each["content"] for each in reversed(as_messages(prompt)) if each["role"] == "user")
    return next(asked, "")


def with_question(prompt: Prompt, text: str) -> Prompt:
    text = text.encode(errors="replace").decode()
    if isinstance(prompt, str):
        return text
    for index, message in reversed(list(enumerate(prompt))):
        if message["role"] == "user":
            return [*prompt[:index], message | {"content": text}, *prompt[index + 1 :]]
    return [*prompt, Message(role="user", content=text)] if text else prompt
