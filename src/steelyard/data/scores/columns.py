"""The columns in which a row holds a model's scores."""

TOKEN_IDS = "token_ids"
LOGPROBS = "logprobs"
ENTROPIES = "entropies"
TOP_TOKEN_IDS = "top_token_ids"
TOP_LOGPROBS = "top_logprobs"
# A server's completion also has `tokens` and `token_logprobs`.
PER_TOKEN_COLUMNS = (TOKEN_IDS, LOGPROBS, ENTROPIES, TOP_TOKEN_IDS, TOP_LOGPROBS, "tokens", "token_logprobs")
SCORE_COLUMNS = (*PER_TOKEN_COLUMNS, "loss")
