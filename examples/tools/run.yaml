# yaml-language-server: $schema=../../docs/config.schema.json
# Tool calls. The chats are made up, and the test's cities, times and groceries are in none that is trained.
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: tools.jinja  # the model's own has no place for a call
data: train.jsonl
evals:
  test: {data: test.jsonl, metrics: tool_calls, max_new_tokens: 48}
out: runs/tools
epochs: 3
batch_size: 6
lr: 2.0e-4
# For Glaive's function calls, replace or add these:
#   data: llamafactory/glaive_toolcall_en
#   evals: {}
#   holdout: 0.05
#   metrics: tool_calls
#   max_new_tokens: 96
