"""What a row means: a context, and the answers to it. Formats decide that, and no later stage guesses it again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from steelyard.data.chat.messages import Conversation, Message, as_context
from steelyard.data.store.schema import TokenizedExample, digest
from steelyard.data.tokens.inference import first_weight, token_prompt_id
from steelyard.data.weights.pieces import Piece, text_of


@dataclass(slots=True)
class Answer:
    """One answer. It is pieces if the context is text, messages if that is a chat, or tokens that include it."""

    pieces: list[Piece] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    tokenized: TokenizedExample | None = None
    is_rejected: bool = False  # it is the worse of a pair


@dataclass(slots=True)
class Meaning:
    """A context with its answers. The row's weight, sign or reward is still to be applied to them.

    Attributes:
        context: Everything before the answers. It may be trained too, as a chat's earlier replies are.
        is_inferred: The row does not say where its context ends, so that was inferred from its weights.
    """

    context: list[Piece] | Conversation
    answers: list[Answer]
    is_inferred: bool = False

    @classmethod
    def of_chat(cls, chat: Conversation) -> "Meaning":
        """Takes the last trained reply as the answer. If an earlier one is bad, the answer begins with that."""
        messages = chat.messages
        turns = chat.trained_turns or [index for index, message in enumerate(messages) if message.weight]
        bad_turns = [index for index in turns[:-1] if _has_negative_weight(messages[index])]
        start = min(bad_turns or turns[-1:], default=len(messages))
        return cls(chat.with_messages(messages[:start]), [Answer(messages=messages[start:])])

    @classmethod
    def of_pieces(cls, pieces: list[Piece]) -> "Meaning":
        """Takes the pieces before the first weight as the context, or else a lightly weighted start."""
        start = first_weight([piece.weight for piece in pieces], untrainable=0)
        context = [piece._replace(role="prompt") for piece in pieces[:start]]
        return cls(context, [Answer(pieces[start:])], is_inferred=True)

    @classmethod
    def of_tokens(cls, example: TokenizedExample) -> "Meaning":
        return cls([], [Answer(tokenized=example)], is_inferred=True)

    @property
    def prompt_id(self) -> int:
        """A digest of the context, which neither the tokenizer nor truncation changes. It is 0 if there is none."""
        if tokenized := self.answers[0].tokenized:
            return token_prompt_id(tokenized)
        return prompt_id_of(self.context if isinstance(self.context, Conversation) else text_of(self.context))

    @property
    def system(self) -> str | None:
        """A chat's system message, or an empty string if it has none. It is None if the row is not a chat."""
        if not isinstance(self.context, Conversation):
            return None
        messages = self.context.messages
        if messages and messages[0].role == "system":
            return messages[0].text
        return ""

    @property
    def has_earlier_replies(self) -> bool:
        """Whether text or turns of the context are trained."""
        parts = self.context.messages if isinstance(self.context, Conversation) else self.context
        return any(part.weight for part in parts)

    def with_answers_alone(self) -> "Meaning":
        """Gives the context weight 0. Use it when a row's verdict is only about its answers."""
        if isinstance(self.context, Conversation):
            return replace(self, context=self.context.with_messages(as_context(self.context.messages)))
        if tokenized := self.answers[0].tokenized:
            start = tokenized.answer_start
            return Meaning.of_tokens(replace(tokenized, weights=[0.0] * start + tokenized.weights[start:]))
        return replace(self, context=[Piece(piece.text, 0.0, "prompt") for piece in self.context])

    def as_rollout(self) -> "Meaning":
        """Makes the answer begin with the first trained turn, since a reward is for all of them."""
        (answer,) = self.answers
        if tokenized := answer.tokenized:
            start = min(tokenized.answer_start, first_weight(tokenized.weights, untrainable=1))
            return Meaning.of_tokens(replace(tokenized, answer_start=start))
        if isinstance(self.context, Conversation):
            messages = self.context.messages
            start = min(self.context.trained_turns, default=len(messages))
            context = self.context.with_messages(messages[:start])
            return Meaning(context, [Answer(messages=messages[start:] + answer.messages)])
        start = next((index for index, piece in enumerate(self.context) if piece.earlier), len(self.context))
        turns = [piece._replace(earlier=False) for piece in self.context[start:]]
        return replace(self, context=self.context[:start], answers=[Answer(turns + answer.pieces)])

    def conversation_with(self, answer: Answer) -> Conversation:
        """Joins a chat's context and one answer."""
        assert isinstance(self.context, Conversation)
        context = [each if each.weight is None else replace(each, earlier=True) for each in self.context.messages]
        return self.context.with_messages(context + answer.messages)

    def weights(self, answer: Answer) -> Iterator[float]:
        """Yields weights that show whether an answer is trained with its context, and with which signs."""
        if answer.tokenized:
            yield from np.unique(answer.tokenized.weights).tolist()
        elif isinstance(self.context, Conversation):
            for message in (*self.context.messages, *answer.messages):
                yield from _weights_in(message)
        else:
            yield from (piece.weight for piece in (*self.context, *answer.pieces) if piece.text)


def prompt_id_of(context: str | Conversation) -> int:
    if isinstance(context, Conversation):
        return chat_prompt_ids(context)[-1]
    text = context.rstrip()  # A space between the prompt and the answer may be in either of them.
    return digest(text.encode()) if text else 0


def chat_prompt_ids(chat: Conversation) -> list[int]:
    """Returns the id of the context before each message, and last that of the whole chat."""
    ids = [0]
    if chat.tools or chat.template_kwargs:
        ids = [_digest_of([chat.tools, chat.template_kwargs])]
    for message in chat.messages:
        calls = [call["function"] for call in message.calls]  # Their ids are left out, because those are random.
        reasoning = sorted(set(filter(None, message.reasoning.values())))
        ids.append(_digest_of([ids[-1], message.role, message.text.strip(), calls, reasoning]))
    return ids


def _digest_of(value: Sequence[object]) -> int:
    return digest(repr(value).encode())


def _weights_in(message: Message) -> list[float]:
    if not message.weight:
        return []
    parts = [*(piece.weight for piece in message.pieces), *message.call_weights.values()]
    if message.reasoning or len(message.calls) > len(message.call_weights):
        parts.append(1.0)
    return [-abs(part) if message.weight < 0 else part for part in parts]


def _has_negative_weight(message: Message) -> bool:
    return any(weight < 0 for weight in _weights_in(message))
