"""Reads a source that may have no end, in windows of rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

from steelyard.data.format import format_fields
from steelyard.data.sources import DataSource, open_source
from steelyard.settings.data import DataSettings


def windows(data: Any, settings: DataSettings, size: int) -> Iterator[DataSource]:
    """Yields `size` rows at a time, pass after pass, until a pass has none."""
    for epoch in count():
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        source = open_source(data, settings)
        rows = source.rows(format_fields(), settings)
        window = list(islice(rows, size))
        if not window:
            return
        while window:
            following = list(islice(rows, size))
            if len(following) < size:  # a few last rows might all be unusable, which is an error for a window
                window, following = window + following, []
            yield replace(source, read=lambda _, window=window: window, files=[], dataset=None)  # type: ignore[misc]
            window = following
