import pytest
import torch

from steelyard.notices import notice_once

# Tiny models are faster on one thread.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_notices():
    notice_once.cache_clear()
