"""Alpaca rows: an `instruction`, with an `input` and an `output` or with several `instances` of those."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from steelyard.data.chat.messages import Conversation, Message, message_of
from steelyard.data.formats.base import Format, Prompt
from steelyard.data.formats.formatter import answer_pieces
from steelyard.data.meaning import Answer, Meaning
from steelyard.data.rows.fields import Fields, RowError, shown
from steelyard.data.rows.values import as_answer, as_list, as_text
from steelyard.data.weights.pieces import ANY_ANSWER, Piece

Turn = tuple[str, str, list[Piece]]  # an instruction, its input, and the output


class Alpaca(Format):
    order = 50
    fields = ("instruction", "output")

    def matches(self, fields: Fields) -> bool:
        return fields.has("instruction") and fields.has("output", "instances")

    def matches_prompt(self, fields: Fields) -> bool:
        return self.matches(fields) or (fields.has("instruction") and not fields.has("completion"))

    def meanings(self, fields: Fields) -> list[Meaning]:
        instruction = as_text(fields.take("instruction"), "instruction")
        history = as_list(fields.take("history") or [], "history", '[["question", "answer"]]')
        if any(not isinstance(pair, list | tuple) or len(pair) != 2 for pair in history):
            raise RowError(f'history is {shown(history)}. Give pairs such as [["question", "answer"]].')
        earlier = [(as_text(question, "history"), "", answer_pieces(answer, "history")) for question, answer in history]
        if fields.has("output"):
            instances = [{"input": fields.take("input"), "output": fields.take("output")}]
            spans = fields.take("spans")
        else:
            instances = as_list(fields.take("instances"), "instances", '[{"output": "..."}]')
            spans = None
        if not instances or not all(isinstance(instance, Mapping) for instance in instances):
            raise RowError(f"instances is {shown(instances)}. Give objects with input and output.")
        as_chat = self.formatter.chat.available if self.settings.chat is None else self.settings.chat
        if as_chat:
            render = partial(self._as_chat, self.formatter.conversation([], fields))
        else:
            render = partial(self._as_text, fields.take("system"))
        meanings = []
        for instance in instances:
            input_text = ""
            if instance.get("input") is not None:
                input_text = as_answer(instance["input"], "input").strip()
            last = (instruction, input_text, answer_pieces(instance.get("output"), "output", spans))
            meanings.append(render([*earlier, last]))
        return meanings

    def prompt(self, fields: Fields) -> Prompt:
        if self.matches(fields):
            return super().prompt(fields)
        fields.put("output", ANY_ANSWER)
        return super().prompt(fields)._replace(references=[])

    def _as_chat(self, chat: Conversation, turns: list[Turn]) -> Meaning:
        messages = list(chat.messages)
        for instruction, input_text, output in turns:
            request = f"{instruction}\n\n{input_text}" if input_text else instruction
            messages.append(message_of("user", request))
            messages.append(Message("assistant", output, 1.0))
        return Meaning.of_chat(chat.with_messages(messages))

    def _as_text(self, system: Any, turns: list[Turn]) -> Meaning:
        context: list[Piece] = []
        answer: list[Piece] = []
        before = f"{as_text(system, 'system')}\n\n" if system else ""
        for instruction, input_text, output in turns:
            prompt = f"{before}### Instruction:\n{instruction}\n\n"
            if input_text:
                prompt += f"### Input:\n{input_text}\n\n"
            context += [piece._replace(earlier=True) for piece in answer]
            context.append(Piece(f"{prompt}### Response:\n", self.settings.prompt_weight, "prompt"))
            answer = output
            before = "\n\n"
        return Meaning(context, [Answer(answer)])


FORMAT = Alpaca
