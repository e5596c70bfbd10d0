# Teaches distilgpt2 to write an MNLI label and stop. The tables have the columns prem, hyp and label:
#   steelyard train examples/mnli/run.yaml --data train.tsv --eval val=validation.tsv
model: distilbert/distilgpt2
out: runs/mnli
prompt: "mnli premise: {prem} hypothesis: {hyp} target:"
label_column: label
epochs: 1
batch_size: 32
lr: 2.0e-4
