# Teaches distilgpt2 to write an MNLI label and stop. The tables have the columns prem, hyp and label:
#   steelyard train examples/mnli/run.yaml --data train.tsv --eval val=validation.tsv
model: distilbert/distilgpt2
out: runs/mnli
prompt: "mnli premise: {prem} hypothesis: {hyp} target:"
label_column: label
max_length: 48  # cuts the start of long premises
lora: 16
epochs: 2
batch_size: 16
lr: 1.0e-3
