"""Writes settings.md from the settings' own descriptions: `python docs/write_settings.py`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from steelyard.settings import groups

PAGE = Path(__file__).with_name("settings.md")
TAKEN_BY = {
    groups.ReadSettings: "`encode`, `evaluate`, `train`, and each set",
    groups.DataSettings: "`encode`, `evaluate`, `train`, and each set",
    groups.ScoreSettings: "`evaluate`, `score_choices`, `train`, and each evaluation set",
    groups.GenerateSettings: "`generate`, `evaluate`, `train`, and each evaluation set",
    groups.MetricSettings: "`evaluate`, `train`, and each evaluation set",
    groups.ComputeSettings: "`evaluate`, `score_choices`, `generate` and `train`",
    groups.WeightsSettings: "`load`, `train`, and the commands `eval` and `predict`",
    groups.ModelSettings: "`load` and `train`",
    groups.PlanSettings: "`train`",
    groups.ObjectiveSettings: "`train` and the bridge",
    groups.LoopSettings: "`train`",
    groups.WatchSettings: "`train`",
}


def page() -> str:
    lines = ["# Settings", "", "A setting has one name in Python and in YAML. Its flag has dashes: `--batch-size 8`,"]
    lines.append("`--no-shuffle`. The commands add `model`, `data` and `evals` (`--eval`); see their `--help`.")
    for group, takers in TAKEN_BY.items():
        lines += ["", f"## {str(group.__doc__).rstrip('.')}", "", f"For {takers}.", ""]
        lines += ["| Setting | Default | Meaning |", "|---|---|---|"]
        for name in group.__annotations__:
            field = group.model_fields[name]
            default = field.get_default(call_default_factory=True)
            shown = "" if default in (None, [], {}) else f"`{default!r}`"
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            meaning = str(field.description) + (f" One of: {', '.join(choices)}." if choices else "")
            lines.append(f"| `{name}` | {shown} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
