# yaml-language-server: $schema=../../docs/config.schema.json
# Long summaries with the real checkpoint, which has not been run: docs/benchmarks.md measures its shape.
model: allenai/led-base-16384
data: {train: {data: ccdv/arxiv-summarization, subset: document}}
evals: {val: {data: ccdv/arxiv-summarization, subset: document, eval_sample: 50, metrics: rouge, eval_every: 200}}
prompt: "{article}"
completion: "{abstract}"
max_target_length: 512
long_rows: cut_end
quantize: 4bit
lora: 16
activation_checkpointing: true
batch_size: 4
num_beams: 2
no_repeat_ngram_size: 3
max_new_tokens: 512
keep_best: true
out: runs/led
