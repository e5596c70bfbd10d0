"""Real checkpoints and tokenizers, which are downloaded by name."""

import pytest
import torch
from tiny import assert_same_gradients, dense_loss, gradients
from tokenizers_made import weighted_runs

import steelyard as sy
from steelyard.model.selfcheck import route_for

pytestmark = pytest.mark.slow
ROWS = [
    {"pieces": [["What is 6 x 3? ", 0], ["Six threes make 18.", 1], ["\n#### 18", 4]]},
    {"prompt": "What is 6 x 3?", "chosen": " It is 18.", "rejected": " It is 19."},
]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_takes_the_fast_path_and_gives_its_own_gradients(name):
    model, tokenizer = sy.load(name)
    examples = sy.encode(ROWS, tokenizer, model=model)
    assert weighted_runs(examples[0], tokenizer) == [
        (" Six threes make 18.", 1),
        (f"\n#### 18{tokenizer.eos_token}", 4),
    ]
    actual, expected = sy.loss(model, examples), dense_loss(model, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients(model, actual), gradients(model, expected), 1e-3)
    for dtype in (torch.float32, torch.bfloat16):
        route = route_for(model.to(dtype))
        assert (route.packing.layout, route.head) == ("forest", "fused")
