"""Writes the model card of a trained model."""

import os
import re
from pathlib import Path, PurePath
from typing import Any

import yaml

from steelyard.colours import printable
from steelyard.data.chat.rendering import prints_the_date
from steelyard.errors import counted
from steelyard.model import introspect
from steelyard.model.loading.pretrained_files import read_json
from steelyard.report.card.snippet import Snippet
from steelyard.report.card.snippet_loading import is_adapter
from steelyard.report.runs import RunFiles
from steelyard.report.tables import results
from steelyard.settings.training import TrainSettings

_FILES = ("chat_template", "shots_data")  # unlike data, these settings are recorded as they were given
_NOT_IN_CARD = {"out", "run_name", "overwrite", "resume", "progress", "push_to_hub", "trackers", "project", "chat_date"}


def model_card(name: str, run: RunFiles | None, snippet: Snippet) -> str:
    """Renders the card. It names no local folder, since it may be published. `run` trained the model."""
    base = run.config.get("model") if run else str(introspect.transformer_of(snippet.model).name_or_path)
    library = "peft" if is_adapter(snippet.folder) else "transformers"
    front_matter = {"library_name": library, "tags": ["steelyard"]}
    if run and isinstance(base, str) and not Path(base).is_absolute() and not _has_local_base(snippet.folder):
        front_matter["base_model"] = base
    lines = ["---", yaml.safe_dump(front_matter).strip(), "---", "", f"# {_escaped(name)}", ""]
    base_name = _escaped(_without_folders(base) or "A model")
    if run:
        steps = f" for {counted(run.last_step, 'step')}" if run.lines else ""
        lines.append(f"{base_name}, fine-tuned with Steelyard{steps}.")
    else:
        lines.append(f"Exported with Steelyard from {base_name}, with any adapter merged in.")
    lines += ["", "## Use", *_prompting(snippet), "", *_fenced(snippet.code(), "python"), "", _limits(snippet)]
    if run:
        lines += _training(run)
    return "\n".join([*lines, ""])


def _has_local_base(folder: Path) -> bool:
    if not is_adapter(folder):
        return False
    return Path(read_json(folder / "adapter_config.json").get("base_model_name_or_path") or "").is_absolute()


def _prompting(snippet: Snippet) -> list[str]:
    """Describes how the model is prompted. Templates are shown as Python strings, so that every space is visible."""
    settings = snippet.settings
    sentences = []
    if snippet.takes_chats and snippet.takes_text:
        sentences.append("The model takes plain text, or a chat in its tokenizer's template.")
    elif snippet.takes_chats:
        sentences.append("The model takes a chat, in its tokenizer's template.")
    else:
        sentences.append("The model takes plain text, with no chat template.")
    shown = {"prompt": settings.prompt, "completion": settings.completion, "labels": settings.labels}
    shown |= {f"prompt of the set {printable(name)}": text for name, text in snippet.usage.set_prompts.items()}
    lines = [f"{name}: {value!r}" for name, value in shown.items() if value is not None]
    if settings.chat_template_kwargs and snippet.takes_chats:
        sentences.append("The template has the run's variables as its defaults.")
        lines.append(f"chat_template_kwargs: {settings.chat_template_kwargs!r}")
    if lines:
        sentences.append("It was trained with these settings. In a template, braces stand for a row's columns.")
    paragraphs = ["", " ".join(sentences)]
    if lines:
        paragraphs += ["", *_fenced("\n".join(lines), "text")]
    if snippet.scores:
        chosen = "the index of the likeliest choice" if settings.eval_kind == "choices" else "the likeliest label"
        return [*paragraphs, "", f"This program scores each answer after the prompt, and returns {chosen}."]
    return [*paragraphs, "", "This program generates for a row, with the settings in `generation_config.json`."]


def _limits(snippet: Snippet) -> str:
    """Describes where the card's program differs from `steelyard predict`."""
    settings = snippet.settings
    sentences = [
        "It gives the `prediction` of `steelyard predict` for a row whose values are text, that fits the model, and "
        "that quotes no special token."
    ]
    if snippet.usage.set_prompts:
        sentences.append("For a row of a set that has a prompt of its own, put that template into the program.")
    if settings.shots and snippet.scores:
        sentences.append(f"The run put {counted(settings.shots, 'example')} before each query, and this does not.")
    if snippet.options["do_sample"] and not snippet.scores:
        sentences.append("It samples, so the texts agree only in their distribution.")
    if snippet.takes_chats and settings.chat_date and prints_the_date(snippet.tokenizer, None):
        sentences.append(f"The template prints today's date, which in the run was {settings.chat_date}.")
    if snippet.saved.get("stop_strings"):
        sentences.append(
            "The generation config has stop strings, so any other call of `generate` or of a pipeline needs "
            "`tokenizer=tokenizer`."
        )
    return " ".join(sentences)


def _training(run: RunFiles) -> list[str]:
    lines = []
    if rows := results([run]).rows:
        lines += ["", "## Results", "", "| Metric | Before → after |", "|---|---|"]
        lines += [f"| {_escaped(name)} | {value} |" for name, value in rows]
    for name, facts in run.overview.get("data", {}).items():
        lines += ["", f"## Data: {_escaped(name)}", ""]
        lines += [f"- {heading}: {_escaped(fact)}" for heading, fact in facts.items()]
    defaults = TrainSettings().model_dump(mode="json", exclude=_NOT_IN_CARD)
    changed = {name: run.config[name] for name, default in defaults.items() if run.config.get(name, default) != default}
    if "chat_template" in changed:
        changed["chat_template"] = "chat_template.jinja"  # the copy that is saved with the model
    inputs = {name: run.config[name] for name in ("data", "evals", "versions") if run.config.get(name)}
    text = yaml.safe_dump(_without_folders(changed | inputs), sort_keys=False, allow_unicode=True)
    return [*lines, "", "## Settings", "", *(f"    {printable(line)}" for line in text.splitlines())]


def _fenced(text: str, language: str) -> list[str]:
    """Returns a code block. Its fence is longer than any run of backticks in the text, so the text cannot end it."""
    longest = max(map(len, re.findall("`*", text)))
    fence = "`" * max(3, longest + 1)
    return [fence + language, text, fence]


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _file_name(item) if key in _FILES else _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, str) and PurePath(value).is_absolute():
        return PurePath(value).name
    return value


def _file_name(value: Any) -> Any:
    """Removes a path's folders. A template's text or a hub name is returned unchanged."""
    if isinstance(value, str) and os.path.exists(value):  # noqa: PTH110
        return PurePath(value).name
    return value


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*<>\[\]|#])", r"\\\1", printable(text))
