"""The `steelyard` command. Slow imports such as torch happen only after a command's settings have been parsed."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

import steelyard
from steelyard.colours import printable_lines
from steelyard.errors import SteelyardError, first_line
from steelyard.logging import logger, run_scope

_COMMANDS = {
    "train": "Fine-tune a model.",
    "sweep": "Train with each combination of some settings, and compare the runs.",
    "inspect": "Show what a model would learn from some data, without loading its weights.",
    "plan": "Estimate a run's steps, tokens and memory, without its weights or a GPU.",
    "eval": "Evaluate a model, or compare two.",
    "predict": "Write each row with the model's choice, class or generated text.",
    "sample": "Sample and grade several answers to each prompt, as rows to train on.",
    "score": "Write each row with its loss and per-token scores, which a student can be distilled from.",
    "chat": "Talk to a run or a model in the terminal.",
    "report": "Write the report of a run, or of several side by side.",
    "export": "Write a model, or merge an adapter into one, for transformers, vLLM or llama.cpp.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status, which is 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's default encoding lacks most characters
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if arguments is None:
        arguments = sys.argv[1:]
    chosen = _make_parser().parse_args(arguments or ["--help"])

    from steelyard.cli import commands
    from steelyard.settings.hints import hints_in

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    if os.environ.get("RANK", "0") != "0":  # rank 0 prints the same warnings, except those about memory
        handler.addFilter(lambda record: "memory" in record.getMessage().lower())
    logger.addHandler(handler)
    try:
        with run_scope(), hints_in("flags"):
            run_command = getattr(commands, f"run_{chosen.command}")
            run_command(chosen.rest, _COMMANDS[chosen.command])
        if sys.stdout is not None:  # it is None if the shell closed it, as with `>&-`
            sys.stdout.flush()
    except SteelyardError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `steelyard inspect --json | head`
        sys.stdout = None
    except OSError as error:
        # Errors about Steelyard's own files carry the file's name, so an error without one is about stdout.
        problem = f"{error.filename or 'stdout'}: {error.strerror}" if error.strerror else first_line(error)
        _drop_unwritable_output()
        print(f"error: {printable_lines(problem)}. Check the path, its space and its permissions.", file=sys.stderr)
        return 2
    finally:
        logger.removeHandler(handler)
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="steelyard",
        description=steelyard.__doc__,
        epilog="commands:\n" + "\n".join(f"  {name:<9} {summary}" for name, summary in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"steelyard {steelyard.__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="one of those below")
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="see steelyard COMMAND --help")
    return parser


def _drop_unwritable_output() -> None:
    """Discards stdout if it cannot be written. Otherwise Python would flush it again at exit and print a traceback."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        sys.stdout = None
