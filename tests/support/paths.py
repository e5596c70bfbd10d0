"""Where the tests find the project's own files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"  # runs that earlier releases wrote
