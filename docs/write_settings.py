"""Writes the pages of settings and of names, and config.schema.json: `python docs/write_settings.py`."""

import json
from pathlib import Path
from typing import Any

from steelyard.cli.options import TrainCommand
from steelyard.settings import data, evaluation, model, run_choice, training
from steelyard.settings.aliases import ALIASES
from steelyard.settings.base import choices_of

DOCS = Path(__file__).parent
PAGE = DOCS / "reference" / "settings.md"
NAMES = DOCS / "reference" / "names.md"
SCHEMA = DOCS / "config.schema.json"
BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
TAKEN_BY = {
    data.ReadSettings: "`encode`, `evaluate`, `train`, and each set",
    data.DataSettings: "`encode`, `evaluate`, `train`, and each set",
    evaluation.ChoiceSettings: "`evaluate`, `score_choices`, `train`, each evaluation set, and the objective `choices`",
    evaluation.ScoreSettings: "`evaluate`, `score_choices`, `train`, and each evaluation set",
    evaluation.GenerateSettings: "`generate`, `evaluate`, `train`, and each evaluation set",
    evaluation.MetricSettings: "`evaluate`, `train`, and each evaluation set",
    evaluation.SampleSettings: "`sample`, `evaluate`, `train`, and each set",
    evaluation.ComputeSettings: "`evaluate`, `score_choices`, `generate` and `train`",
    run_choice.RunChoice: "whatever takes a [run's folder](runs.md) as its model",
    model.WeightsSettings: "whatever takes a model by its name",
    model.ModelSettings: "`load` and `train`",
    training.SamplerSettings: "`train`",
    training.ObjectiveSettings: "`train` and `WeightedTrainer`",
    training.LoopSettings: "`train`",
    training.BestModelSettings: "`train`",
    training.TrackingSettings: "`train`",
}


def page() -> str:
    lines = ["# Settings", "", "A setting has one name in Python and in YAML. Its flag has dashes: `--batch-size 8`,"]
    lines.append("`--no-shuffle`. The commands add `model`, `data` and `evals` (`--eval`); see their `--help`.")
    lines.append("[config.schema.json](../config.schema.json) lets an editor check and complete a file of them.")
    for group, takers in TAKEN_BY.items():
        lines += ["", f"## {str(group.__doc__).rstrip('.')}", "", f"For {takers}.", ""]
        lines += ["| Setting | Default | Meaning |", "|---|---|---|"]
        for name in group.__annotations__:
            field = group.model_fields[name]
            default = field.get_default(call_default_factory=True)
            shown = "" if default in (None, [], {}) else f"`{default!r}`"
            choices = choices_of(field)
            meaning = " ".join(str(field.description).split()) + (f" One of: {', '.join(choices)}." if choices else "")
            lines.append(f"| `{name}` | {shown} | {meaning} |")
    return "\n".join(lines) + "\n"


def names() -> str:
    lines = [
        "# Other libraries' names",
        "",
        "These are the settings of `sy.train`, YAML files and flags that other libraries call something else. If you",
        "pass one of their names, the error gives you ours. A name that is not listed is the same here, or has no",
        "counterpart. A trainer that you keep goes on taking its own arguments.",
    ]
    for library, aliases in ALIASES.items():
        lines += ["", f"| {library} | Steelyard | Note |", "|---|---|---|"]
        for alias in aliases:
            theirs, ours = ([f"`{name}`" for name in each.split()] for each in (alias.theirs, alias.ours))
            lines.append(f"| {', '.join(theirs)} | {' or '.join(ours)} | {alias.note} |")
    return "\n".join(lines) + "\n"


def schema() -> str:
    """Lists and mappings have short forms, and YAML reads a number such as 2e-4 as text."""
    document = TrainCommand.model_json_schema() | {"title": "Steelyard", "description": "A file of settings."}
    document.pop("required")  # a flag may give them
    for name, field in document["properties"].items():
        kinds = {variant.get("type") for variant in field.get("anyOf", [field])}
        short: list[dict[str, Any]] = [{"type": "string", "pattern": r"^\d+[eE]-?\d+$"}] if "number" in kinds else []
        short += [{"type": ["string", "array", "object"]}] if kinds & {"array", "object"} else []
        field.pop("title", None)
        if "description" in field:
            field["description"] = " ".join(field["description"].split())
        for variant in field.get("anyOf", [field]):  # pydantic keeps its own names for bounds that follow a validator
            variant |= {keyword: variant.pop(bound) for bound, keyword in BOUNDS.items() if bound in variant}
        if short:
            notes = {key: field.pop(key) for key in ("description", "default") if key in field}
            document["properties"][name] = notes | {"anyOf": [*field.get("anyOf", [field]), *short]}
    document["properties"] |= {"format_version": {"const": 1}, "versions": {"type": "object"}}
    return json.dumps(document, indent=1) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    NAMES.write_text(names(), encoding="utf-8")
    SCHEMA.write_text(schema(), encoding="utf-8")
