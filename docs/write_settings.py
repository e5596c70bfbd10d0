"""Writes settings.md, config.schema.json and the names in migration.md: `python docs/write_settings.py`."""

import json
from pathlib import Path
from typing import Any

from steelyard.cli.options import TrainCommand
from steelyard.settings import data, evaluation, model, run_choice, training
from steelyard.settings.aliases import ALIASES
from steelyard.settings.base import choices_of

PAGE = Path(__file__).with_name("settings.md")
SCHEMA = PAGE.with_name("config.schema.json")
MIGRATION = PAGE.with_name("migration.md")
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
    lines.append("[config.schema.json](config.schema.json) lets an editor check and complete a file of them.")
    for group, takers in TAKEN_BY.items():
        lines += ["", f"## {str(group.__doc__).rstrip('.')}", "", f"For {takers}.", ""]
        lines += ["| Setting | Default | Meaning |", "|---|---|---|"]
        for name in group.__annotations__:
            field = group.model_fields[name]
            default = field.get_default(call_default_factory=True)
            shown = "" if default in (None, [], {}) else f"`{default!r}`"
            choices = choices_of(field)
            meaning = str(field.description) + (f" One of: {', '.join(choices)}." if choices else "")
            lines.append(f"| `{name}` | {shown} | {meaning} |")
    return "\n".join(lines) + "\n"


def migration() -> str:
    """Returns the page with its last section, on other libraries' names, written anew."""
    lines = [
        MIGRATION.read_text(encoding="utf-8").partition("## Names\n")[0] + "## Names\n",
        "For `sy.train`, YAML files and flags; an error gives the same answer. A name that is not listed is the same",
        "here, or has no counterpart. A trainer that you keep goes on taking its own arguments.",
    ]
    for library, aliases in ALIASES.items():
        lines += ["", f"| {library} | Steelyard | Note |", "|---|---|---|"]
        for alias in aliases:
            theirs, ours = ([f"`{name}`" for name in names.split()] for names in (alias.theirs, alias.ours))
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
        for variant in field.get("anyOf", [field]):  # pydantic keeps its own names for bounds that follow a validator
            variant |= {keyword: variant.pop(bound) for bound, keyword in BOUNDS.items() if bound in variant}
        if short:
            notes = {key: field.pop(key) for key in ("description", "default") if key in field}
            document["properties"][name] = notes | {"anyOf": [*field.get("anyOf", [field]), *short]}
    document["properties"] |= {"format_version": {"const": 1}, "versions": {"type": "object"}}
    return json.dumps(document, indent=1) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    MIGRATION.write_text(migration(), encoding="utf-8")
    SCHEMA.write_text(schema(), encoding="utf-8")
