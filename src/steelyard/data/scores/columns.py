"""The columns in which a row holds a model's scores."""

TOKEN_IDS = "token_ids"
LOGPROBS = "logprobs"
ENTROPIES = "entropies"
TOP_TOKEN_IDS = "top_token_ids"
TOP_LOGPROBS = "top_logprobs"
# With those that a server's completion has beside them.
PER_TOKEN_COLUMNS = (TOKEN_IDS, LOGPROBS, ENTROPIES, TOP_TOKEN_IDS, TOP_LOGPROBS, "tokens", "token_logprobs")
SCORE_COLUMNS = (*PER_TOKEN_COLUMNS, "loss")
