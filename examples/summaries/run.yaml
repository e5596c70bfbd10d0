# yaml-language-server: $schema=../../docs/config.schema.json
# Summaries with ROUGE during training, on made-up council reports.
# led.yaml is the same job at full length: arXiv papers, 16,384 tokens and a 4-bit base.
model: google/flan-t5-small
data: train.jsonl
evals: {val: validation.jsonl}
out: runs/summaries
prompt: "summarize: {report}"
completion: "{summary}"
metrics: rouge
num_beams: 2
max_new_tokens: 32
lora: 16
epochs: 4
batch_size: 6
lr: 2.0e-3
# For the BillSum summaries, replace these:
#   data: FiscalNote/billsum
#   evals: {val: {data: FiscalNote/billsum, eval_sample: 100}}
#   prompt: "summarize: {text}"
#   max_new_tokens: 256
