"""What a dataset format provides."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple

from steelyard.data.chat.messages import Conversation
from steelyard.data.meaning import Meaning
from steelyard.data.rows.fields import Fields, RowError
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.weights.pieces import Piece, text_of
from steelyard.plugins import FORMATS, load_plugin, plugin_names

if TYPE_CHECKING:
    from steelyard.data.formats.formatter import Formatter


class Prompt(NamedTuple):
    """A row to generate from: text without weights, or a chat."""

    example: TextExample  # still empty for a chat
    references: list[str]
    conversation: Conversation | None = None  # its last message may be the reference text

    @classmethod
    def of_text(cls, text: str, reference_texts: list[str]) -> "Prompt":
        return cls(TextExample([Piece(text, 0.0)]), reference_texts)

    @classmethod
    def of_chat(cls, chat: Conversation) -> "Prompt":
        reference_texts = []
        if chat.messages:
            last = chat.messages[-1]
            if last.role == "assistant" and (last.weight or 0) >= 0:
                reference_texts.append(last.text)
        return cls(TextExample([], chat=True), reference_texts, chat)


class Format:
    """One way in which a row gives its context and its answer.

    To add a format, put a subclass in a module of `data/formats`, and assign it to `FORMAT` there. Its methods `take`
    the fields that they use. The fields that are left become the example's meta. For a format of whole
    conversations, subclass `Chat` and write only `messages`.
    """

    # If several formats match a row, the one with the lowest order is used. The built-in ones have 10 to 75.
    order: ClassVar[int] = 0
    # A row matches if it has any of these fields. They are also used to find a table's header and to report typos.
    fields: ClassVar[tuple[str, ...]]

    def __init__(self, formatter: "Formatter") -> None:
        self.formatter = formatter
        self.settings = formatter.settings
        self.warnings = formatter.warnings

    def matches(self, fields: Fields) -> bool:
        return fields.has(*self.fields)

    def meanings(self, fields: Fields) -> list[Meaning]:
        """Reads the row's context and answers. Only a row that holds several texts has more than one meaning."""
        raise NotImplementedError

    def matches_prompt(self, fields: Fields) -> bool:
        """Whether a row to generate from has this format. Override it if such rows may lack their answer."""
        return self.matches(fields)

    def prompt(self, fields: Fields) -> Prompt:
        """Returns what training puts before the row's answer, with that answer as the reference text."""
        meaning = self.meanings(fields)[0]
        answer = meaning.answers[0]
        if isinstance(meaning.context, Conversation):
            messages = [*meaning.context.messages, *answer.messages]
            while len(messages) > 1 and messages[-1].role != "assistant":
                messages.pop()
            return Prompt.of_chat(meaning.context.with_messages(messages))
        if meaning.is_inferred and not text_of(meaning.context).strip():
            raise RowError(
                "none of its pieces is a prompt to generate from. Give the prompt's pieces weight 0; or to train them "
                "too, give the row as prompt and completion, and set prompt_weight."
            )
        return Prompt.of_text(text_of(meaning.context), [text_of(answer.pieces)])


def format_classes() -> list[type[Format]]:
    modules = [load_plugin(FORMATS, name) for name in plugin_names(FORMATS)]
    return sorted((module.FORMAT for module in modules if hasattr(module, "FORMAT")), key=lambda kind: kind.order)


def format_fields() -> tuple[str, ...]:
    names: list[str] = []
    for kind in format_classes():
        names += kind.fields
    return tuple(dict.fromkeys(names))
