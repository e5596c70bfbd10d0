"""Other libraries' names for Steelyard's settings. Error messages and docs/reference/names.md use this table."""

from typing import NamedTuple


class Alias(NamedTuple):
    """Maps another library's settings to Steelyard's.

    Both fields hold names separated by spaces. An entry of `ours` may also be `name=value`. An error message suggests
    the first entry that the called function accepts.
    """

    theirs: str
    ours: str
    note: str = ""


_PER_STEP = "It counts the examples of a whole optimizer step, over all ranks. Micro-batches are sized for you."
_SCHEDULES = "It is linear, cosine, constant, or wsd for warmup_stable_decay."
_TEMPLATES = "Templates name the columns in braces, as in 'Question: {question}'."

ALIASES = {
    "Trainer": [
        Alias("output_dir", "out"),
        Alias("overwrite_output_dir", "overwrite"),
        Alias("resume_from_checkpoint", "resume=true", "It takes the last checkpoint in the run's folder."),
        Alias("num_train_epochs", "epochs"),
        Alias("learning_rate", "lr"),
        Alias("lr_scheduler_type", "schedule", _SCHEDULES),
        Alias("lr_scheduler_kwargs", "schedule", "The only other setting of a schedule is warmup."),
        Alias("num_decay_steps num_stable_steps", "schedule=wsd", "It decays over the last fifth of the steps."),
        Alias("warmup_steps warmup_ratio", "warmup", "A value below 1 is a fraction of all steps."),
        Alias("optim", "optimizer", "It is adamw, adamw_8bit or muon."),
        Alias(
            "per_device_train_batch_size per_gpu_train_batch_size train_batch_size gradient_accumulation_steps",
            "batch_size",
            _PER_STEP,
        ),
        Alias(
            "per_device_eval_batch_size eval_batch_size eval_accumulation_steps",
            "eval_micro_batch_tokens micro_batch_tokens",
            "It counts tokens, and is chosen for the device if you leave it out.",
        ),
        Alias("gradient_checkpointing", "activation_checkpointing"),
        Alias("bf16 bf16_full_eval", "precision=bf16 dtype=bf16"),
        Alias("fp16 fp16_full_eval", "precision=fp16 dtype=fp16"),
        Alias("torch_compile", "compile"),
        Alias("fsdp fsdp_config deepspeed", "parallel=fsdp"),
        Alias("eval_steps eval_strategy evaluation_strategy", "eval_every", "It is a number of steps, epoch or end."),
        Alias("eval_on_start", "", "Every set is evaluated at step 0."),
        Alias("train_dataset", "data"),
        Alias("eval_dataset", "evals", "It maps names to sets."),
        Alias("save_steps save_strategy", "save_every", "It is a number of steps, a time such as 30m, or never."),
        Alias("num_generations num_return_sequences", "samples", "It is for sample, evaluate and train."),
        Alias("reward_funcs", "reward", "It is one function (row, text)."),
        Alias("save_total_limit", "keep_checkpoints"),
        Alias("load_best_model_at_end", "keep_best", "The best model is result.best_model. result.model is the last."),
        Alias("metric_for_best_model", "best_metric", "It is NAME/METRIC, such as val/loss."),
        Alias("greater_is_better", "best_is", "It is highest or lowest."),
        Alias("early_stopping_patience", "patience"),
        Alias("report_to", "trackers"),
        Alias("logging_steps logging_strategy logging_dir", "", "Every step is logged, in the run's folder."),
        Alias("disable_tqdm", "progress=false"),
        Alias("hub_model_id", "push_to_hub"),
        Alias("streaming", "stream"),
        Alias("ddp_timeout", "rank_timeout", "It is a time such as 30m."),
        Alias("data_seed", "seed"),
        Alias("compute_metrics", "metrics", "It takes rouge, or a function (predictions, references) of texts."),
        Alias("predict_with_generate", "metrics=rouge"),
        Alias("generation_max_length val_max_target_length", "max_new_tokens"),
        Alias("generation_num_beams", "num_beams"),
        Alias("compute_loss_func", "objective", "It takes a function (targets)."),
        Alias("model_name_or_path model_name", "model"),
        Alias("train_file dataset_name", "data"),
        Alias("validation_file", "evals", "It maps names to sets."),
        Alias("dataset_config_name dataset_config", "subset"),
        Alias("max_train_samples max_samples", "max_rows"),
        Alias("max_eval_samples", "eval_sample"),
        Alias("block_size", "max_length", "Rows are not joined into blocks."),
        Alias("group_by_length pad_to_multiple_of", "", "Batches are laid out for you, mostly without padding."),
        Alias("data_collator remove_unused_columns", "", "Weights and labels come from the rows' columns."),
        Alias("load_in_4bit", "quantize=4bit"),
        Alias("load_in_8bit", "quantize=8bit"),
        Alias("quantization_config", "quantize", "It is 4bit or 8bit."),
        Alias("torch_dtype dtype", "precision dtype", "It is fp32, bf16 or fp16; export takes dtype."),
    ],
    "TRL": [
        Alias("max_seq_length", "max_length"),
        Alias("truncation_mode max_prompt_length", "long_rows", "It says what happens to a row over max_length."),
        Alias("packing padding_free eval_packing", "", "Rows are always packed, and never attend to each other."),
        Alias("dataset_text_field formatting_func", "completion", _TEMPLATES),
        Alias("completion_only_loss assistant_only_loss", "", "Only answers are trained, unless prompt_weight is set."),
        Alias("chat_template_path", "chat_template"),
        Alias("loss_type", "objective"),
        Alias("ref_model", "reference_model"),
        Alias("teacher_model teacher_model_name_or_path", "teacher", "Set objective to distill too."),
        Alias("rpo_alpha", "sft_weight"),
        Alias("undesirable_weight", "negative_strength"),
    ],
    "PEFT": [
        Alias("r lora_r lora_rank peft_config", "lora", "It is the adapter's rank."),
        Alias("target_modules lora_target_modules", "lora_targets"),
        Alias("use_dora peft_use_dora", "dora"),
        Alias("trainable_token_indices", "add_tokens", "It takes the tokens' text."),
    ],
    "Axolotl": [
        Alias("base_model", "model"),
        Alias("datasets", "data", "It is a path, or maps names to paths."),
        Alias("test_datasets", "evals", "It maps names to sets."),
        Alias("val_set_size", "holdout", "It is a fraction of the rows."),
        Alias("sequence_len", "max_length"),
        Alias("num_epochs", "epochs"),
        Alias("micro_batch_size", "batch_size", _PER_STEP),
        Alias("lr_scheduler", "schedule", _SCHEDULES),
        Alias("adapter", "lora", "It is the adapter's rank."),
        Alias("lora_target_linear", "", "An adapter is added to all linear layers by default."),
        Alias("train_on_inputs", "prompt_weight=1"),
        Alias("sample_packing pad_to_sequence_len", "", "Rows are always packed, and never attend to each other."),
        Alias("evals_per_epoch", "eval_every", "It is a number of steps, epoch or end."),
        Alias("saves_per_epoch", "save_every", "It is a number of steps, a time such as 30m, or never."),
        Alias("rl", "objective"),
        Alias("rl_beta dpo_beta", "beta"),
        Alias("wandb_project", "project", "Add wandb to trackers too."),
        Alias("wandb_name", "run_name"),
        Alias("flash_attention", "", "It is used wherever the GPU has it."),
    ],
}
BY_NAME = {name: alias for aliases in ALIASES.values() for alias in aliases for name in alias.theirs.split()}
# `batch_size` is a setting of training only. Someone who passes it elsewhere means the size of a forward pass.
BY_NAME["batch_size"] = BY_NAME["eval_batch_size"]
