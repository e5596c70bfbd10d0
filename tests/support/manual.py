"""Follows the manual as a reader would: page after page, in one folder that starts with a copy of `examples/`.

A block's language says what is done with it. `python` is run, in one namespace for each page. `bash` is run. `yaml` is
saved under the name in its first line. `py` and `sh` need something that a test lacks, such as a cluster. `text` is
what a command prints, and `console` is a command with what it prints.
"""

import re
import shlex
import shutil
from pathlib import Path

from paths import ROOT

README = ROOT / "README.md"
GUIDES = [README, *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = sorted(ROOT.glob("docs/reference/*.md"))
PAGES = GUIDES + REFERENCE
_MODEL_NAME = re.compile(r"\b(?:HuggingFaceTB|distilbert|openai-community|google|allenai)/[\w.-]+")


def blocks(page):
    """Returns the language and the text of each code block."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"))


def commands_in(text):
    return [shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()]


def follow(pages, command, models, *, one_epoch=False):
    """Runs the pages in the working folder, and returns the files that each page wrote.

    `models` takes the name of a model in the manual, and returns the name or folder to use instead.
    """

    def with_models(text):
        if one_epoch:
            text = re.sub(r"(?m)^epochs: \d+", "epochs: 1", text)
        return _MODEL_NAME.sub(lambda match: models(match[0]), text)

    shutil.copytree(ROOT / "examples", "examples")
    for config in Path("examples").glob("*/*.yaml"):
        config.write_text(with_models(config.read_text(encoding="utf-8")), encoding="utf-8")
    written = {}
    for page in pages:
        variables = {}
        before = _modification_times()
        for language, text in blocks(page):
            if language == "python":
                exec(compile(with_models(text), page.name, "exec"), variables)
            elif language == "yaml":
                file_name = re.match(r"# (\S+\.yaml)\n", text)[1]
                Path(file_name).write_text(with_models(text), encoding="utf-8")
            elif language == "bash":
                for program, *arguments in commands_in(with_models(text)):
                    status, _, error = command(*arguments)
                    assert (program, status) == ("steelyard", 0), f"{page.name}: {shlex.join(arguments)}\n{error}"
        written[page.name] = {path for path, time in _modification_times().items() if before.get(path) != time}
    return written


def _modification_times():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file() and path.parts[0] != "cache"}
