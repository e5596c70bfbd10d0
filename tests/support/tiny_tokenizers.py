"""Small tokenizers of the common kinds, trained on the spot."""

import copy
from functools import cache
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

_CORPUS = ["Answer: yes", "Answer: no", "the football is good", "the cat is bad", "one two three"] * 20
_SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
KINDS = ("plain", "bos", "trimmed", "metaspace")


def tiny_tokenizer(kind="plain", chat_template=None):
    """Returns a tokenizer that has at most 300 tokens and pads with EOS.

    - `plain` is like GPT-2's.
    - `bos` adds a BOS.
    - `trimmed` normalises to NFC and trims spaces from its offsets.
    - `metaspace` is like SentencePiece, and adds both BOS and EOS.
    """
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(_trained(kind)), **special)
    tokenizer.chat_template = chat_template
    return tokenizer


@cache
def _trained(kind):
    if kind == "metaspace":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    if kind == "trimmed":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.post_processor = processors.ByteLevel(add_prefix_space=False, trim_offsets=True)
    elif kind != "plain":
        single = "<s> $A" if kind == "bos" else "<s> $A </s>"
        tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


def runs(example, tokenizer):
    """The example as `(text, weight)` for each run of tokens with one weight."""
    found = []
    pairs = zip(example.tokens, example.weights, strict=True)
    for weight, run in groupby(pairs, key=lambda pair: pair[1]):
        tokens = [token for token, _ in run]
        found.append((tokenizer.decode(tokens), weight))
    return found


def weighted_runs(example, tokenizer):
    return [(text, weight) for text, weight in runs(example, tokenizer) if weight]
