"""Writes the program in a model card. It uses plain transformers, and gives the same results as `predict`.

The user's text enters the program only through `repr`, so it cannot inject code.
"""

import re
from pathlib import Path
from typing import Any

from steelyard.data.chat.branches import OPEN_REASONING
from steelyard.data.chat.output.parsing import has_foreign_response_template
from steelyard.data.chat.output.serving import content_start
from steelyard.data.tokens.limits import limits_of
from steelyard.data.weights.pieces import ANY_ANSWER
from steelyard.example import SOURCE_INPUTS
from steelyard.generation.options import GenerationOptions
from steelyard.generation.turn_syntax import TurnSyntax
from steelyard.model import introspect
from steelyard.model.loading.preparation import as_token_list
from steelyard.report.card.snippet_loading import loading_lines
from steelyard.report.card.usage import Usage, chat_template_of, sample_chat

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_STEP = re.compile(r"[^.\[\]]+")
_FEW_POSITIONS = 4096  # in a model with a context this short, a prompt often leaves no room for all the new tokens
_TRANSFORMERS_DEFAULTS = {"do_sample": False, "num_beams": 1}


class Snippet:
    """The program for the model in `folder`. `saved` is the generation config that is saved there."""

    def __init__(
        self, model: Any, tokenizer: Any, usage: Usage, options: GenerationOptions, saved: dict[str, Any], folder: Path
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.usage = usage
        self.options = options
        self.saved = saved
        self.folder = folder
        self.settings = usage.parsed
        self.is_seq2seq = introspect.has_encoder(model)
        self.takes_chats = usage.may_be_chat and bool(tokenizer.chat_template)
        self.takes_text = usage.row_kind != "chat" or not self.takes_chats
        classifies = bool(self.settings.labels) and self.settings.eval_kind != "generate"
        self.scores = classifies or self.settings.eval_kind == "choices"  # otherwise the program generates
        self._chat = chat_template_of(tokenizer, self.settings)
        self._columns: list[str] = []  # the columns that the program reads

    def code(self) -> str:
        if self.takes_chats and self.takes_text:
            dispatch = ['return predict_chat(row) if "messages" in row else predict_text(row)']
            bodies = {
                "predict_text": self._body(is_chat=False),
                "predict_chat": self._body(is_chat=True),
                "predict": dispatch,
            }
        else:
            bodies = {"predict": self._body(is_chat=self.takes_chats)}
        functions = ["\n".join([f"def {name}(row):", *_indented(body)]) for name, body in bodies.items()]
        imports = ["import re", ""] if any("re.compile(" in function for function in functions) else []
        start = "\n".join([*imports, *loading_lines(self.model, self.folder)])
        return "\n\n\n".join([start, *functions, self._example()])

    def _body(self, is_chat: bool) -> list[str]:
        lines = self._chat_prompt() if is_chat else self._text_prompt()
        if self.is_seq2seq:
            lines += self._source()
        if self.scores:
            return lines + self._scoring(is_chat)
        return lines + self._generation(is_chat)

    def _text_prompt(self) -> list[str]:
        if self.usage.row_kind == "alpaca":
            self._columns.append("instruction")
            return [
                r"""prompt = f"### Instruction:\n{row['instruction']}\n\n" """.strip(),
                'if row.get("input", "").strip():',
                r"""    prompt += f"### Input:\n{row['input'].strip()}\n\n" """.rstrip(),
                r'prompt += "### Response:\n"',
            ]
        return [f"prompt = {self._question()}"]

    def _chat_prompt(self) -> list[str]:
        if self.settings.chat:
            lines = [
                f'messages = [{{"role": "user", "content": {self._question()}}}]',
                'if row.get("system"):',
                '    messages.insert(0, {"role": "system", "content": row["system"]})',
            ]
        else:
            lines = ['messages = row["messages"]']
        arguments = 'messages, tools=row.get("tools"), add_generation_prompt=True, tokenize=False'
        return [*lines, f"prompt = tokenizer.apply_chat_template({arguments})"]

    def _question(self) -> str:
        default = "{query}" if self.settings.eval_kind == "choices" else "{prompt}"
        return self._filled(default if self.settings.prompt is None else self.settings.prompt)

    def _filled(self, template: str, label_column: str | None = None) -> str:
        """Returns a Python expression that fills in a template from `row`. The label column comes from `label`."""
        values = []

        def blank(field: re.Match[str]) -> str:
            path = field[1]
            if path is None:
                return field[0]
            if path == label_column:
                values.append("label")
            else:
                self._columns.append(path)
                values.append("row" + "".join(f"[{key!r}]" for key in _keys(path)))
            return "{}"

        text = _FIELD.sub(blank, template)
        if text == "{}":
            return values[0]
        return f"{text!r}.format({', '.join(values)})"

    def _source(self) -> list[str]:
        limit = limits_of(self.settings, self.tokenizer, introspect.data_config(self.model)).source
        cut = f", truncation=True, max_length={limit}" if limit else ""
        lines = [
            f'ids = tokenizer(prompt.rstrip(){cut}, return_tensors="pt").input_ids.to(model.device)',
            'inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}',
        ]
        if hasattr(introspect.transformer_of(self.model).config, SOURCE_INPUTS["global_attention_mask"]):
            lines.append('inputs["global_attention_mask"] = torch.zeros_like(ids)')
            lines.append('inputs["global_attention_mask"][:, 0] = 1')
        return lines

    def _added_tokens(self) -> tuple[list[int], list[int]]:
        """Returns the special tokens that the tokenizer puts before a text, and those that it puts after it."""
        text = {"text_target": "a"} if self.is_seq2seq else {"text": "a"}
        bare = self.tokenizer(**text, add_special_tokens=False).input_ids
        full = self.tokenizer(**text, add_special_tokens=True).input_ids
        start = next((i for i in range(len(full)) if full[i : i + len(bare)] == bare), 0)
        return full[:start], full[start + len(bare) :]

    def _tokenising(self, is_chat: bool) -> tuple[str, str]:
        """Returns two pieces of code that give a prompt exactly one BOS and no EOS.

        The first goes before the tokenizer's result, and the second is added to the tokenizer's arguments.
        """
        leading, trailing = self._added_tokens()
        bos = self.tokenizer.bos_token
        has_own_start = is_chat or (bos and (self.settings.prompt or "").startswith(bos))
        if not has_own_start and not trailing:
            return "", ""
        before = f"{leading} + " if leading and not has_own_start else ""
        return before, ", add_special_tokens=False"

    def _prompt_tokens(self, is_chat: bool) -> list[str]:
        before, arguments = self._tokenising(is_chat)
        lines = [f"ids = {before}tokenizer(prompt{arguments}).input_ids"]
        if self._may_join_answer(is_chat):
            lines.append(
                "if prompt[-1:].isspace():  # in training, a last space may have joined the answer's first token"
            )
            if self.tokenizer.is_fast:
                lines.append(f"    joined = tokenizer(prompt + {ANY_ANSWER!r}{arguments})")
                lines.append(f"    ids = {before}joined.input_ids[: joined.char_to_token(len(prompt))]")
            else:
                lines.append(f'    ids = {before}tokenizer(prompt.removesuffix(" "){arguments}).input_ids')
        return [
            *lines,
            "ids = torch.tensor([ids], device=model.device)",
            'inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}',
        ]

    def _may_join_answer(self, is_chat: bool) -> bool:
        """Tells whether a prompt may end in whitespace that is tokenised differently once an answer follows it."""
        if not is_chat:
            template = self.settings.prompt
            return template is None or template.endswith("}") or template[-1:].isspace()
        prompt = self._chat.prompt(sample_chat(), None)
        alone = self.tokenizer.tokenize(prompt)
        joined = self.tokenizer.tokenize(prompt + ANY_ANSWER)
        return joined[: len(alone)] != alone

    def _generation(self, is_chat: bool) -> list[str]:
        if self.is_seq2seq:
            lines = ["start = 1  # after the decoder's first token"]
        else:
            lines = [*self._prompt_tokens(is_chat), "start = ids.shape[1]"]
        arguments = self._generate_arguments()
        stops = self.options["stop_strings"] or []
        stops = [stops] if isinstance(stops, str) else list(stops)
        if is_chat:
            stops += TurnSyntax(self.tokenizer, self.settings).end_texts
        if stops:
            lines += self._stopping(stops, is_chat)
            arguments.append("stopping_criteria=[is_stopped]")
        if self.saved.get("stop_strings"):
            arguments.append("stop_strings=None")
        lines.append(f"new = model.generate({', '.join(['**inputs', *arguments])})[0, start:].tolist()")
        return lines + self._decoding(is_chat, has_stops=bool(stops))

    def _decoding(self, is_chat: bool, *, has_stops: bool) -> list[str]:
        """Returns the code that turns the generated tokens, `new`, into the returned text."""
        lines = []
        parses = is_chat and bool(getattr(self.tokenizer, "response_template", None))
        needs_special = parses and (
            has_foreign_response_template(self.tokenizer) or self._chat.parser(sample_chat()).needs_special_tokens
        )
        eos_tokens = self.options.eos_tokens
        if self.tokenizer.decode(eos_tokens, skip_special_tokens=not needs_special):
            lines += [f"if new[-1] in {eos_tokens}:", "    new.pop()"]
        lines.append(f"text = tokenizer.decode(new, skip_special_tokens={not needs_special})")
        if has_stops:
            lines += ["if stop := first_stop(text):", "    text = text[: stop.start()]"]
        if not parses:
            return [*lines, "return text"]
        lines.append("# The message also has the reasoning and the tool calls.")
        lines.append('message = tokenizer.parse_response(text, prefix=prompt, tools=row.get("tools"))')
        if has_foreign_response_template(self.tokenizer):
            return [*lines, 'return message.get("content", "").strip()']
        return [*lines, 'return text if message["content"] == text.strip() else message["content"]']

    def _generate_arguments(self) -> list[str]:
        """Lists the arguments for `generate`: the token limit, and where `predict` differs from the saved config."""
        options = self.options
        cap = str(options.max_new_tokens(1))
        if not self.is_seq2seq and options.positions <= _FEW_POSITIONS:
            cap = f"min({cap}, {options.positions + 1} - start)"
        arguments = [f"max_new_tokens={cap}"]
        for name, default in _TRANSFORMERS_DEFAULTS.items():
            if options[name] != (self.saved.get(name) or default):
                arguments.append(f"{name}={options[name]!r}")
        if set(options.eos_tokens) != set(as_token_list(self.saved.get("eos_token_id"))):
            arguments.append(f"eos_token_id={options.eos_tokens!r}")
        return arguments

    def _stopping(self, stops: list[str], is_chat: bool) -> list[str]:
        lines = [
            "# transformers' stop_strings would also match across the end of the prompt, and stay in the text.",
            f'stops = re.compile("|".join(map(re.escape, {stops!r})))',
            "",
            "def first_stop(text):",
        ]
        if is_chat:
            pattern = content_start(self._chat.parser(sample_chat()))
            opened = OPEN_REASONING.search(self._chat.prompt(sample_chat(), None))
            if opened:
                start = f"re.match({pattern!r}, {opened[0]!r} + text).end() - {len(opened[0])}"
            else:
                start = f"re.match({pattern!r}, text).end()"
            lines.append(f"    content_start = {start}  # after any reasoning")
            lines.append("    return stops.search(text, content_start)")
        else:
            lines.append("    return stops.search(text)")
        return [
            *lines,
            "",
            "def is_stopped(sequences, scores, **_):",
            "    texts = tokenizer.batch_decode(sequences[:, start:])",
            "    return torch.tensor([bool(first_stop(text)) for text in texts], device=sequences.device)",
            "",
        ]

    def _scoring(self, is_chat: bool) -> list[str]:
        settings = self.settings
        lines = []
        if is_chat:
            prompt = self._chat.prompt(sample_chat(), None)
            opening = self._chat.prompt(sample_chat(), None, with_opening=True).removeprefix(prompt)
            if opening:
                lines.append(f"prompt += {opening!r}")
        separator = "" if is_chat else settings.separator
        answer = f"{separator!r} + label" if separator else "label"
        if settings.eval_kind == "choices":
            labels = 'row["choices"]'
        else:
            labels = repr(settings.labels)
            if settings.completion is not None:
                answer = self._filled(settings.completion, settings.label_column or "label")
        if is_chat and self._chat.reply(" a ", sample_chat()) == "a":  # the template strips each reply
            answer = f"({answer}).strip()"
        lines += [f"labels = {labels}", "scores = []", "for label in labels:", f"    answer = {answer}"]
        lines += _indented(self._answer_logits(is_chat))
        lines.append("    scores.append(logits.float().log_softmax(-1).gather(1, ids[0, -count:, None]).sum().item())")
        best = "scores.index(max(scores))"
        return [*lines, f"return {best}" if settings.eval_kind == "choices" else f"return labels[{best}]"]

    def _answer_logits(self, is_chat: bool) -> list[str]:
        """Returns the code for `logits`, which predict the last `count` of the `ids`."""
        if self.is_seq2seq:
            leading = self._added_tokens()[0]
            before = f"{leading} + " if leading else ""
            return [
                "encoded = tokenizer(text_target=answer.lstrip(), add_special_tokens=False)",
                "count = len(encoded.input_ids)",
                f"ids = torch.tensor([{before}encoded.input_ids], device=model.device)",
                "with torch.no_grad():",
                "    logits = model(**inputs, labels=ids).logits[0, -count:]",
            ]
        before, arguments = self._tokenising(is_chat)
        if self.tokenizer.is_fast:
            lines = [
                f"encoded = tokenizer(prompt + answer{arguments}, return_offsets_mapping=True)",
                "count = sum(end > len(prompt.rstrip()) for _, end in encoded.offset_mapping)  # the answer's tokens",
            ]
        else:
            lines = [
                f"encoded = tokenizer(prompt + answer{arguments})",
                f"count = len(encoded.input_ids) - len(tokenizer(prompt.rstrip(){arguments}).input_ids)",
            ]
        return [
            *lines,
            f"ids = torch.tensor([{before}encoded.input_ids], device=model.device)",
            "with torch.no_grad():",
            "    logits = model(input_ids=ids).logits[0, -count - 1 : -1]",
        ]

    def _example(self) -> str:
        """Returns a sample call of `predict`. Call this last, once the other methods have collected the columns."""
        if self.takes_chats and not self.settings.chat:
            row: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello!"}]}
        elif any(len(_keys(path)) > 1 for path in self._columns):
            return "# Call predict with a row, as a dict."
        else:
            row = {_keys(path)[0]: "Your text" for path in self._columns}
        if self.settings.eval_kind == "choices":
            row["choices"] = ["yes", "no"]
        return f"print(predict({row!r}))"


def _keys(path: str) -> list[Any]:
    """Splits a template's `a.b[0]` into the keys and indices that lead to the value."""
    first, *others = _STEP.findall(path)
    return [first, *(int(step) if re.fullmatch(r"-?\d+", step) else step for step in others)]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]
