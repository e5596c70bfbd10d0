"""Writes a report that contains its own checksum, since a report can be anywhere and a user may have edited it."""

import re
import zlib
from pathlib import Path

from steelyard.errors import SteelyardError
from steelyard.fileio import write_atomic

_SECURITY_POLICY = b"default-src 'none'; style-src 'unsafe-inline'; img-src data:"  # in every release's page
_CHECKSUM_LINE = re.compile(rb"<!-- Written by Steelyard, with the checksum (\d+) -->\n")


def write_report(path: Path, page: str) -> None:
    """Puts the checksum after the first line, which declares the document's type."""
    checksum = zlib.crc32(page.encode(errors="backslashreplace"))
    first_line, newline, rest = page.partition("\n")
    write_atomic(path, [first_line, newline, f"<!-- Written by Steelyard, with the checksum {checksum} -->\n", rest])


def is_own_report(path: Path) -> bool:
    """Whether a file is a report as Steelyard wrote it. Those of earlier releases have no checksum."""
    if path.is_symlink() or not path.is_file():
        return False
    content = path.read_bytes()
    line = _CHECKSUM_LINE.search(content)
    if line is None:
        return _SECURITY_POLICY in content
    page = content[: line.start()] + content[line.end() :]
    return int(line[1]) == zlib.crc32(page)


def check_report_path(path: Path) -> None:
    """Refuses a path at which a report would replace a file of the user's."""
    if path.is_symlink() or (path.exists() and not is_own_report(path)):
        raise SteelyardError(f"out: {path} exists, and is not an unedited Steelyard report. Move it, or change out.")
