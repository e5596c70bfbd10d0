"""Writes the start of a model card's program, which loads the model with plain transformers and PEFT."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from steelyard.model import introspect
from steelyard.model.loading.bare_copy import bare_copy
from steelyard.model.loading.pretrained_files import PretrainedFiles, read_json
from steelyard.model.loading.quantisation import quantisation_options
from steelyard.model.loading.weights import auto_class

_START = [
    "",
    'path = "."  # the folder of this file, or its name on the hub',
    "tokenizer = AutoTokenizer.from_pretrained(path)",
]


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def loading_lines(model: Any, folder: Path) -> list[str]:
    """Returns the code that loads `model` and `tokenizer` from the files in `folder`."""
    transformer = introspect.transformer_of(model)
    if not is_adapter(folder):
        # A text-only model is saved in the class of its checkpoint.
        is_same_class = read_json(folder / "config.json").get("model_type") == transformer.config.model_type
        config = transformer.config if is_same_class else AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model_class = auto_class(config).__name__
        imports = ["import torch", f"from transformers import {model_class}, AutoTokenizer"]
        return [*imports, *_START, f"model = {model_class}.from_pretrained(path, dtype=torch.float32)"]

    model_class = auto_class(transformer.config).__name__
    names = [model_class, "AutoTokenizer", "GenerationConfig"]
    lines = ["base = PeftConfig.from_pretrained(path).base_model_name_or_path"]
    arguments = "base, dtype=torch.float32"
    stored = PretrainedFiles.of(transformer).config()
    options = quantisation_options(model)
    if options and "quantization_config" not in stored:
        names.append("BitsAndBytesConfig")
        listed = ", ".join(f"{name}={value!r}" for name, value in options.items())
        lines.append(f"quantisation = BitsAndBytesConfig({listed})  # as in training")
        arguments += ", quantization_config=quantisation"
    lines.append(f"model = {model_class}.from_pretrained({arguments})")
    size = introspect.text_config(model).vocab_size
    if stored.get("text_config", stored).get("vocab_size", size) != size:
        lines += _resizing_lines(model, size)
    lines.append("model.generation_config = GenerationConfig.from_pretrained(path)")
    lines.append("model = PeftModel.from_pretrained(model, path)")
    imports = ["import torch", "from peft import PeftConfig, PeftModel"]
    return [*imports, f"from transformers import {', '.join(sorted(names))}", *_START, *lines]


def _resizing_lines(model: Any, size: int) -> list[str]:
    base = bare_copy(model)
    head = base.get_output_embeddings()
    is_tied = head is not None and head.weight is base.get_input_embeddings().weight
    lines = []
    if getattr(base.config, "tie_word_embeddings", False) and not is_tied:
        lines.append("model.config.tie_word_embeddings = False  # or resizing would tie them")
    return [*lines, f"model.resize_token_embeddings({size})  # for the added tokens"]
