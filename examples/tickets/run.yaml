# Routes made-up support tickets. The team's name has weight 4, the reply 1 and the ticket 0.
model: HuggingFaceTB/SmolLM2-135M
data: train.jsonl
out: runs/tickets
epochs: 4
batch_size: 6
lr: 2.0e-4
