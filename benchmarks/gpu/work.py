"""What every contestant on a GPU gets: a random model of Llama-3.2-1B's shape, and generated examples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import steelyard as sy
from steelyard.model.kernels import hub_kernels

BOS = 1
EOS = 2
LR = 2e-5


@dataclass(frozen=True)
class Work:
    folder: str  # for the model, which every contestant loads from there
    vocabulary: int = 128_256
    width: int = 2048
    inner_width: int = 8192
    layers: int = 16
    heads: int = 32
    key_heads: int = 8
    median_length: int = 400
    longest: int = 2048
    prefix: int = 0  # tokens before each example, which all examples of a step share
    batch_size: int = 16
    steps: int = 8  # in one epoch
    epochs: int = 4  # the first holds the start-up, and is timed apart
    device: str = "cuda"

    def save_model(self) -> None:
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.inner_width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_heads,
            max_position_embeddings=131_072,
            tie_word_embeddings=True,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(self.folder)

    def model(self, dtype: torch.dtype = torch.float32, attention: str = "sdpa", *, kernels: bool = True) -> Any:
        """Loads the model with the hub kernels that transformers picks, if they can be had and `kernels` allows."""
        options = {"dtype": dtype, "attn_implementation": attention, "device_map": self.device}
        if not kernels:
            return AutoModelForCausalLM.from_pretrained(self.folder, use_kernels=False, **options)
        return hub_kernels.from_pretrained(AutoModelForCausalLM, self.folder, **options)

    def examples(self) -> list[sy.Example]:
        """Returns one epoch, with log-normal lengths. The prompt is the `prefix` and the first third of the rest."""
        draws = np.random.RandomState(0)
        lengths = draws.lognormal(np.log(self.median_length), 0.7, (self.steps, self.batch_size))
        # Sorting each step by length spares the peers that pad most of their padding.
        lengths = np.sort(lengths.clip(8, self.longest).astype(int)).ravel().tolist()
        bodies = [self._tokens(length, draws) for length in lengths]
        prefixes = [self._tokens(self.prefix, draws) if self.prefix else [] for _ in range(self.steps)]
        examples = []
        for index, body in enumerate(bodies):
            tokens = prefixes[index // self.batch_size] + body
            prompt_length = self.prefix + len(body) // 3
            weights = [0.0] * prompt_length + [1.0] * (len(tokens) - prompt_length)
            examples.append(sy.Example(tokens, weights))
        return examples

    def weighted_examples(self) -> list[sy.Example]:
        """Returns two examples of the greatest length for each step, with a weight on every token but the first."""
        draws = np.random.RandomState(0)
        examples = []
        for _ in range(2 * self.steps):
            weights = [0.0, *draws.choice([0.5, 1, 4], self.longest - 1).tolist()]
            examples.append(sy.Example(self._tokens(self.longest, draws), weights))
        return examples

    def operations(self, examples: list[sy.Example]) -> float:
        """Returns the FLOPs that training needs. Padding, masked pairs and repeats of a prefix do not count."""
        lengths = np.array([len(example.tokens) - 1 for example in examples], dtype=float)
        weighted_tokens = sum(np.count_nonzero(example.weights) for example in examples)
        layer_parameters = self.width * (2 * self.width * (1 + self.key_heads / self.heads) + 3 * self.inner_width)
        repeated_prefixes = len(examples) - self.steps
        tokens = lengths.sum() - repeated_prefixes * self.prefix
        pairs = (lengths**2).sum() - repeated_prefixes * self.prefix**2
        body = self.layers * (layer_parameters * tokens + self.width * pairs)
        head = self.vocabulary * self.width * float(weighted_tokens)
        # A multiply-add is two operations, and the backward pass costs twice as much as the forward pass.
        return 6 * (body + head)

    def _tokens(self, length: int, draws: np.random.RandomState) -> list[int]:
        # Zipf's law gives the model something to learn, so that the contestants' losses can disagree.
        ranks = (self.vocabulary - 3) ** draws.uniform(size=length - 2)
        return [BOS, *(ranks.astype(int) + 2).tolist(), EOS]


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": BOS, "</s>": EOS}, unk_token="<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
