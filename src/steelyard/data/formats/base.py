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

    example: TextExample  # a chat's is still empty
    references: list[str]
    conversation: Conversation | None = None  # it may end with the reference

    @classmethod
    def of_text(cls, text: str, references: list[str]) -> "Prompt":
        return cls(TextExample([Piece(text, 0.0)]), references)

    @classmethod
    def of_chat(cls, chat: Conversation) -> "Prompt":
        last = chat.messages[-1:]
        references = [reply.text for reply in last if reply.role == "assistant" and (reply.weight or 0) >= 0]
        return cls(TextExample([], chat=True), references, chat)


class Format:
    """One way in which a row gives its context and its answer. A module of `data/formats` names one as `FORMAT`.

    Its methods `take` the fields that they use. The rest become the example's meta.
    """

    order: ClassVar[int]  # of the formats that match a row, the lowest is used
    fields: ClassVar[tuple[str, ...]]  # by which a table's header is found, and a misspelt column gets a hint

    def __init__(self, formatter: "Formatter") -> None:
        self.formatter, self.settings, self.warnings = formatter, formatter.settings, formatter.warnings

    def matches(self, fields: Fields) -> bool:
        return fields.has(*self.fields)

    def meanings(self, fields: Fields) -> list[Meaning]:
        """Reads the row's context and answers. Only a row that holds several texts has more than one meaning."""
        raise NotImplementedError

    def matches_prompt(self, fields: Fields) -> bool:
        """Whether a row to generate from has this format. Override it if such rows may lack their answer."""
        return self.matches(fields)

    def prompt(self, fields: Fields) -> Prompt:
        """Returns what training puts before the row's answer, with that answer as the reference."""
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
    return tuple(dict.fromkeys(name for kind in format_classes() for name in kind.fields))
