"""`steelyard chat`: reads messages from the terminal or a pipe, and streams the replies."""

import sys
from contextlib import suppress

from steelyard.api.arguments import ModelArguments
from steelyard.api.chat import Chat
from steelyard.cli.options import ChatCommand, given_except
from steelyard.colours import printable_lines
from steelyard.errors import SteelyardError
from steelyard.progress import show

_EXITS = ("/exit", "/quit")
_RESET = "/reset"


def chat(command: ChatCommand) -> None:
    settings = given_except(command, "model", "system")
    call = ModelArguments(command.model, None, settings)
    conversation = Chat(call, command.system)
    call.load()
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  # importing it gives `input` line editing and a history
        show(_introduction(conversation))

    while True:
        fields = _read_message(conversation, is_terminal=is_terminal)
        if fields is None:
            return
        try:
            conversation.answer(fields, lambda text: print(printable_lines(text), end="", flush=True))
        except (KeyboardInterrupt, SteelyardError) as error:
            if not is_terminal:
                raise
            if isinstance(error, SteelyardError):
                show(f"error: {error}")
        print(flush=True)


def _introduction(conversation: Chat) -> str:
    lines = [f"The system message is: {conversation.system}"] if conversation.system else []
    if conversation.is_conversation:
        lines.append(f"{_RESET} starts a new conversation.")
    else:
        lines.append("The model sees each message by itself, without the earlier ones.")
    lines.append("End a line with \\ to go on in the next. Ctrl-C stops a reply, and /exit ends the chat.")
    return "\n".join(lines)


def _read_message(conversation: Chat, *, is_terminal: bool) -> dict[str, str] | None:
    """Reads a text for each column. Returns None once the user has ended the chat."""
    fields: dict[str, str] = {}
    while len(fields) < len(conversation.columns):
        column = conversation.columns[len(fields)]
        label = "> " if column == "prompt" else f"{printable_lines(column)}> "
        try:
            text = input(label if is_terminal else "")
            while text.endswith("\\"):
                text = text[:-1] + "\n" + input("... " if is_terminal else "")
        except EOFError:
            if fields and not is_terminal:
                raise SteelyardError(
                    f"The input ends before {column}. Give a line for each of {', '.join(conversation.columns)}."
                ) from None
            return None
        if text.strip() in _EXITS:
            return None
        if text.strip() == _RESET:
            conversation.reset()
            fields = {}
        elif text.strip() or fields:  # only the first column must not be empty
            fields[column] = text
    return fields
