"""Small tokenizers of the common kinds, trained on the spot."""

import copy
from functools import cache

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
    """`plain` is like GPT-2's, `bos` adds a BOS, `trimmed` composes marks and trims offsets, and `metaspace` is
    like SentencePiece and adds both BOS and EOS. All have at most 300 tokens, and pad with EOS."""
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(_trained(kind)), **special)
    tokenizer.chat_template = chat_template
    return tokenizer


@cache
def _trained(kind):
    if kind == "metaspace":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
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
    groups = []
    for token, weight in zip(example.tokens, example.weights, strict=True):
        if not groups or groups[-1][1] != weight:
            groups.append(([], weight))
        groups[-1][0].append(token)
    return [(tokenizer.decode(tokens), weight) for tokens, weight in groups]


def weighted_runs(example, tokenizer):
    return [run for run in runs(example, tokenizer) if run[1]]
