"""These tests run on `simulated_device`, in a process of their own: `pytest tests/simulated`.

Where there is a GPU, `test_jobs.py` runs on that instead, and the others are left out.
"""

from unittest.mock import patch

import pytest
import simulated_device
import torch
from stand_ins.flash import dense_flash_kernel, real_flash_kernel

from steelyard.model.kernels import flash
from steelyard.settings.fast_paths import is_on

if torch.cuda.is_available():
    collect_ignore = ["test_counts.py", "test_simulator.py"]
else:
    simulated_device.install()


@pytest.fixture
def flash_calls():
    """Gives the device flash attention, as a recent GPU has it."""
    if torch.cuda.is_available():
        if not flash.has_flash(torch.device("cuda")):
            pytest.skip("there is no flash attention")
        with real_flash_kernel() as calls:
            yield calls
        return
    with (
        dense_flash_kernel() as calls,
        patch.object(flash, "has_flash", lambda device: device.type != "cpu" and is_on("flash_attention")),
    ):
        yield calls
