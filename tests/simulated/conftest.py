"""These tests run on `simulated_device`, in a process of their own: `pytest tests/simulated`."""

from unittest.mock import patch

import pytest
import simulated_device
from flash_made import dense_flash_kernel

from steelyard.model.kernels import flash
from steelyard.settings.fast_paths import is_on

simulated_device.install()


@pytest.fixture
def flash_calls():
    """Gives the device flash attention, as a recent GPU has it."""
    with (
        dense_flash_kernel() as calls,
        patch.object(flash, "has_flash", lambda device: device.type != "cpu" and is_on("flash_attention")),
    ):
        yield calls
