"""What the command changes in its process."""

import os
import subprocess
import sys

import pytest

BARS = """
import sys
sys.stderr.isatty = lambda: True
from steelyard.cli.process import prepare_process
prepare_process()
assert "transformers" not in sys.modules
from huggingface_hub.utils import tqdm
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
list(tqdm(range(2), desc="A download", name="huggingface_hub.http_get"))
"""


def run(code, *arguments):
    environment = {name: value for name, value in os.environ.items() if "PROGRESS_BARS" not in name}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True)


@pytest.mark.slow
def test_a_terminal_gets_the_bar_of_a_download_and_none_for_weights(model_folder, tmp_path):
    shown = run(BARS, model_folder, tmp_path).stderr
    assert "A download" in shown
    assert "Loading weights" not in shown
    assert "Writing model shards" not in shown
