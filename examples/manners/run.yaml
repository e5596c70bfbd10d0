# yaml-language-server: $schema=../../docs/config.schema.json
# Negative examples. GPT-2 learns from made-up replies what to say, and what not to.
model: distilbert/distilgpt2
data:
  replies: train.jsonl  # text, with a negative flag
  pairs: pairs.jsonl  # a prompt, with a chosen and a rejected reply
evals: {test: test.jsonl}
out: runs/manners
negatives: contrast  # the unpaired ones are pushed down row by row
epochs: 3
batch_size: 8
lr: 1.0e-4
# For public pairs, replace these:
#   data: Anthropic/hh-rlhf
#   evals: {test: {data: Anthropic/hh-rlhf, eval_sample: 500}}
