# yaml-language-server: $schema=../../docs/config.schema.json
# Weighted spans. Routes made-up support tickets: the team's name has weight 4, the reply 1 and the ticket 0.
model: HuggingFaceTB/SmolLM2-135M
data: train.jsonl
evals: {test: test.jsonl}
eval_every: end
out: runs/tickets
epochs: 4
batch_size: 6
lr: 2.0e-4
# For GSM8K with its final number at weight 4, replace or add these:
#   data: openai/gsm8k
#   evals: {test: openai/gsm8k}
#   subset: main
#   prompt: "{question}\n"
#   completion: "{answer}"
#   weight_rules: {"#### .*": 4}
