"""The peak memory that `steelyard plan` gives, against that of the run itself. It downloads nothing.

On a GPU the peak is the allocator's. On a CPU it is summed from the profiler's allocations, with the run set to keep
the tensors that it would keep on a GPU.
"""

import argparse
import io
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

import steelyard as sy
from benchmarks.harness import isolated, print_table
from steelyard.cli import main as steelyard
from steelyard.model.loading.weights import auto_class
from steelyard.model.memory_trace import like_a_gpu

# The accepted range of the estimate divided by the peak.
LOWEST = 0.95
HIGHEST = 1.15
LORA = {"lora": 16}
QLORA = {"lora": 16, "quantize": "4bit"}
CHECKPOINTING = {"activation_checkpointing": True}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama, all weights": ("llama", {}),
    "Llama, all weights, checkpointing": ("llama", CHECKPOINTING),
    "Llama, LoRA with dropout": ("llama", LORA | {"lora_dropout": 0.1}),
    "Llama, 4-bit": ("llama", QLORA),
    "Llama, 4-bit, checkpointing": ("llama", QLORA | CHECKPOINTING),
    "Qwen3 MoE, all weights": ("qwen3_moe", {}),
    "Qwen3 MoE, LoRA": ("qwen3_moe", LORA),
    "Qwen3.5 hybrid, all weights": ("qwen3_5_text", {}),
    "Qwen3.5 hybrid, LoRA": ("qwen3_5_text", LORA),
    "LED, all weights": ("led", {}),
    "LED, LoRA, checkpointing": ("led", LORA | CHECKPOINTING),
    "LED, 4-bit": ("led", QLORA),
}


class Size(NamedTuple):
    hidden_size: int = 512
    layers: int = 4
    vocab_size: int = 16_000
    tokens: int = 1024  # of the longest example


def config_of(family: str, size: Size) -> Any:
    hidden = size.hidden_size
    heads = max(hidden // 64, 2)
    shape: dict[str, Any] = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": size.layers}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "head_dim": hidden // heads}
    if family == "qwen3_moe":
        shape |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": hidden}
    elif family == "qwen3_5_text":
        shape |= {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads}
        shape |= {"linear_key_head_dim": hidden // heads, "linear_value_head_dim": hidden // heads}
        shape["layer_types"] = ["linear_attention"] * (size.layers - 1) + ["full_attention"]
    elif family == "led":
        shape = {"d_model": hidden, "attention_window": size.tokens // 8}
        shape["max_encoder_position_embeddings"] = size.tokens
        for side in ("encoder", "decoder"):
            shape[f"{side}_layers"] = size.layers // 2
            shape[f"{side}_attention_heads"] = heads
            shape[f"{side}_ffn_dim"] = 4 * hidden
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(family, vocab_size=size.vocab_size, **shape, **special)


def number_tokenizer(vocab_size: int) -> Any:
    """Each number from 3 up is a token."""
    words = ["<pad>", "<s>", "</s>", *map(str, range(3, vocab_size))]
    numbers = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=numbers, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def write_rows(path: Path, lengths: list[tuple[int, int]], vocab_size: int) -> None:
    """Writes a prompt and a completion of random numbers for each pair of lengths."""
    draws = np.random.RandomState(0)

    def text(length: int) -> str:
        return " " + " ".join(map(str, draws.randint(3, vocab_size, length)))

    with path.open("w", encoding="utf-8") as file:
        for prompt_length, completion_length in lengths:
            print(json.dumps({"prompt": text(prompt_length), "completion": text(completion_length)}), file=file)


def compare(case: str, size: Size, precision: str = "bf16") -> tuple[float, float]:
    """Returns the estimate and the peak in bytes, for two steps of a long row and three shorter ones."""
    family, settings = CASES[case]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        data = folder / "data.jsonl"
        config = config_of(family, size)
        torch.manual_seed(0)
        auto_class(config).from_config(config).save_pretrained(folder)
        number_tokenizer(size.vocab_size).save_pretrained(folder)
        lengths = [size.tokens // share - 4 for share in (1, 2, 3, 5)]
        if family == "led":
            pairs = [(length, length // 8) for length in lengths]
            length_setting = "max_source_length"
        else:
            pairs = [(length // 3, length - length // 3) for length in lengths]
            length_setting = "max_length"
        write_rows(data, pairs, size.vocab_size)

        loading = {name: value for name, value in settings.items() if name not in CHECKPOINTING}
        loading["precision"] = precision
        run = {"max_steps": 2, "batch_size": 4, "micro_batch_tokens": size.tokens, "precision": precision}
        run["activation_checkpointing"] = settings.get("activation_checkpointing", False)
        run[length_setting] = size.tokens
        estimate = _planned(folder, {"model": str(folder), "data": str(data), **loading, **run})
        model, tokenizer = sy.load(folder, **loading)
        return estimate, _peak(model, lambda: sy.train(model, tokenizer, data, progress=False, **run))


def _planned(folder: Path, settings: dict[str, Any]) -> float:
    (folder / "run.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    hardware = []
    if not torch.cuda.is_available():
        hardware = ["--gpu-memory", "80", "--fast-paths", "flash_attention=off"]
    with redirect_stdout(io.StringIO()) as printed:
        steelyard(["plan", str(folder / "run.yaml"), "--json", *hardware])
    return json.loads(printed.getvalue())["peak_gb"] * 1e9


def _peak(model: Any, train: Callable[[], object]) -> int:
    if torch.cuda.is_available():
        train()
        return torch.cuda.max_memory_allocated()
    # Tied weights have one address, so they count once.
    bytes_by_address = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    with like_a_gpu(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        train()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    most_added = max(accumulate(event.nbytes() for event in events))  # freeing has a negative size
    return sum(bytes_by_address.values()) + most_added


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    only = parser.parse_args().only
    size = Size(2048, 8, 128_256, 4096) if torch.cuda.is_available() else Size()
    results = {case: isolated(compare, case, size) for case in CASES if only in case}
    table = []
    for case, (estimate, peak) in results.items():
        table.append((case, f"{estimate / 1e6:,.0f}", f"{peak / 1e6:,.0f}", f"{estimate / peak - 1:+.1%}"))
    print_table(("Run", "Estimate MB", "Peak MB", "Error"), table)
    all_close = all(LOWEST <= estimate / peak <= HIGHEST for estimate, peak in results.values())
    return 0 if all_close else 1


if __name__ == "__main__":
    sys.exit(main())
