"""Shows what models make of tickets that they were not trained on: `compare.py BEFORE AFTER`."""

import json
import sys
from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

import steelyard as sy

HELD_OUT = Path(__file__).with_name("test.jsonl")


def show(name: str) -> None:
    model, tokenizer = sy.load(name)
    with torch.no_grad():
        loss = sy.loss(model, sy.encode(HELD_OUT, tokenizer, model=model))
    print(f"\n{name}: held-out loss {loss:.3f}")
    for line in HELD_OUT.read_text(encoding="utf-8").splitlines()[:3]:
        prompt = json.loads(line)["pieces"][0]["text"]
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        output = model.generate(**inputs, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        print("  " + tokenizer.decode(output[0]).replace("\n", " | "))


if __name__ == "__main__":
    disable_progress_bar()
    for model_name in sys.argv[1:]:
        show(model_name)
