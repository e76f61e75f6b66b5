"""Say what to use in place of the options of TRL, transformers, PEFT, verl and axolotl."""

# Our option -> their names for it, where the value means the same.
_THEIR_NAMES = {
    "model": "model_name_or_path base_model base_model_name_or_path",
    "revision": "model_revision revision_of_model",
    "system": "system_prompt default_system_message",
    "limit": "max_samples train_max_samples",
    "warmup_ratio": "lr_warmup_steps_ratio",
    "lora_whole": "lora_modules_to_save modules_to_save",
    "tokenizer": "processing_class tokenizer_name tokenizer_config",
    "chat_template": "chat_template_path",
    "template_options": "chat_template_kwargs",
    "data": "dataset dataset_name train_dataset train_files",
    "eval_data": "eval_dataset val_files",
    "eval_split": "val_set_size",
    "max_length": "max_seq_length sequence_len max_len",
    "shuffle": "shuffle_dataset",
    "output": "output_dir default_local_dir",
    "overwrite": "overwrite_output_dir",
    "steps": "max_steps total_training_steps",
    "epochs": "num_train_epochs num_epochs total_epochs",
    "seed": "data_seed",
    "trackers": "report_to",
    "lr": "learning_rate",
    "lr_decay": "lr_scheduler_type lr_scheduler",
    "warmup_steps": "lr_warmup_steps",
    "optimizer": "optim",
    "adam_betas": "betas",
    "adam_eps": "adam_epsilon",
    "max_grad_norm": "grad_clip clip_grad",
    "eval_every": "eval_steps test_freq",
    "save_every": "save_steps save_freq",
    "keep_checkpoints": "save_total_limit max_actor_ckpt_to_keep",
    "keep_best": "metric_for_best_model",
    "dtype": "torch_dtype",
    "compile": "torch_compile use_torch_compile",
    "activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "micro_batch_tokens": "ppo_max_token_len_per_gpu",
    "context_parallel": "context_parallel_size ulysses_sequence_parallel_size",
    "rank_timeout": "ddp_timeout",
    "lora_rank": "lora_r r",
    "lora_targets": "lora_target_modules lora_target_parameters target_modules target_parameters",
    "reference": "ref_model",
    "teacher": "teacher_model_name_or_path",
    "reward": "reward_funcs reward_model reward_model_name_or_path reward_model_path",
    "env": "environment_factory",
    "group_size": "num_generations",
    "max_new_tokens": "max_completion_length max_response_length response_length max_tokens",
    "rollout_epochs": "num_iterations num_ppo_epochs ppo_epochs",
    "sampler_url": "vllm_server_base_url",
    "sampler_timeout": "vllm_server_timeout",
    "clip_low": "clip_ratio_low",
    "clip_high": "clip_ratio_high",
    "dual_clip": "clip_ratio_c delta",
    "tau_pos": "sapo_temperature_pos",
    "tau_neg": "sapo_temperature_neg",
    "k_pos": "vespo_k_pos",
    "k_neg": "vespo_k_neg",
    "lambda_pos": "vespo_lambda_pos",
    "lambda_neg": "vespo_lambda_neg",
    "negative_drift_limit": "off_policy_mask_threshold",
    "kl_coef": "kl_loss_coef",
    "moe_aux_coef": "router_aux_loss_coef",
    "value_clip": "cliprange_value",
    "value_coef": "vf_coef",
    "beta": "dpo_beta rl_beta",
    "sft_coef": "rpo_alpha",
    "center_coef": "center_rewards_coefficient",
}
# Their name -> our option.
RENAMED = {theirs: ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}

# These have no equivalent here, though each is only one letter away from an option of ours.
LOOKALIKES = {"mode", "sampler", "shards", "tokenize", "type"}

# Their names -> what to do instead. {name} is an option of ours, and only a command that has it gets the advice.
# Advice that names no option is for the training commands.
_ADVICE = {
    "per_device_train_batch_size gradient_accumulation_steps micro_batch_size": (
        "{batch_size} is the whole step's: their batch size x accumulation steps x GPUs. In RL it counts prompts, "
        "not replies. The micro-batches are chosen for you, and change no result"
    ),
    "ppo_mini_batch_size": "{batch_size} counts the records of one optimiser step, over all ranks",
    "train_batch_size": (
        "{batch_size} counts the records of one optimiser step, over all ranks. In RL, verl's train_batch_size is "
        "that times the steps for each rollout"
    ),
    "steps_per_generation": "Divide it by the accumulation steps, and give the result to {steps_per_rollout}",
    "per_device_eval_batch_size eval_accumulation_steps auto_find_batch_size ppo_micro_batch_size_per_gpu": (
        "None is needed: micro-batches are fitted to the memory, and change no result. {micro_batch_tokens} sets them"
    ),
    "packing padding_free packing_strategy eval_packing group_by_length pad_to_multiple_of sample_packing "
    "eval_sample_packing pad_to_sequence_len use_remove_padding": (
        "None is needed: sequences are always packed without padding, and never see each other"
    ),
    "average_tokens_across_devices": "None is needed: the loss is always divided once, over all ranks",
    "use_liger_kernel use_liger_loss use_liger": "None is needed: the head is always fused with the loss",
    "attn_implementation flash_attention": "None is needed: the attention kernel is chosen for the model and device",
    "assistant_only_loss completion_only_loss train_on_inputs": (
        "In a chat, or a prompt with a completion, only the replies are scored: isograd inspect shows which tokens. "
        "To score every token, give records with a text"
    ),
    "precompute_ref_log_probs": "None is needed: the method decides when to run the model in {reference}",
    "disable_dropout": "None is needed: the model's own dropout is always off",
    "remove_unused_columns": "None is needed: the functions in {reward} get every column",
    "dataset_num_proc dataloader_num_workers dataloader_pin_memory": "None is needed: the data is tokenised once",
    "logging_steps logging_strategy logging_dir log_completions": (
        "None is needed: every step goes to metrics.jsonl in the run folder, and every sample to samples.jsonl"
    ),
    "do_train rl": "None is needed: the command says what to do, as in isograd dpo",
    "deepspeed fsdp fsdp_config": "None is needed: under torchrun the model is sharded with FSDP2",
    "bf16 fp16": "Use {dtype} bfloat16, which is the default on a GPU. There is no float16",
    "use_cpu no_cuda": "Use {device} cpu",
    "use_peft peft_config lora_task_type adapter": "Give {lora_rank} to train an adapter",
    "lora_target_linear": "None is needed: that is the default of {lora_targets}",
    "lora_model_dir": "Give the adapter's folder as {model}",
    "use_rslora peft_use_rslora": "Multiply {lora_alpha} by the square root of {lora_rank}, which is the same",
    "trainable_token_indices": "To train tokens' embeddings, see {lora_tokens}",
    "load_in_4bit bnb_4bit_quant_type use_bnb_nested_quant quantization_config": "Use {quantize} nf4",
    "load_in_8bit": "Use {quantize} int8",
    "datasets": "List the files or Hub data sets under {data}. Their formats are recognised",
    "test_datasets": "List the files or Hub data sets under {eval_data}",
    "dataset_config dataset_train_split": "Write {data} OWNER/NAME:SUBSET:SPLIT",
    "dataset_test_split": "Write {eval_data} OWNER/NAME:SUBSET:SPLIT",
    "dataset_text_field": "Use {columns} text=COLUMN",
    "dataset_prompt_column prompt_key": (
        "Use {columns} question=COLUMN, which applies the chat template. For raw text or a chat, use prompt=COLUMN"
    ),
    "max_prompt_length": "There is no separate limit for prompts. {max_length} limits a whole sequence",
    "eos_token pad_token special_tokens": "Set tokens in a copy of the tokenizer, and give that as {tokenizer}",
    "adam_beta1 adam_beta2": "Give both betas to {adam_betas}",
    "min_lr_ratio cosine_min_lr_ratio min_lr_rate": "Multiply it by {lr}, and give the result to {min_lr}",
    "filter_overlong_prompts excess_length_strategy truncation": "Use {overlong}",
    "pretraining_dataset streaming": "Give the files to {data}. They are never held in memory, and long text is split",
    "eval_strategy evaluation_strategy do_eval eval_on_start evals_per_epoch val_before_train": (
        "With {eval_data} or {eval_split}, a run evaluates at its start, at its end and every {eval_every} steps"
    ),
    "save_strategy saves_per_epoch": "Use {save_every}. The model is always saved at the end",
    "load_best_model_at_end greater_is_better": "Use {keep_best}",
    "resume_from_checkpoint resume_mode resume_from_path": "Use {resume}, with the run's folder as {output}",
    "push_to_hub hub_model_id": "After the run, use isograd export --push OWNER/NAME",
    "num_generations num_return_sequences": "Use {samples}",
    "loss_type": "The end of docs/objectives.md gives our options for each of its values",
    "loss_agg_mode": "Use {aggregation}. The end of docs/objectives.md translates its values",
    "adv_estimator": "Use {baseline} and {scale}, or isograd ppo for GAE",
    "kl_loss_type": "Use {kl_estimator}. The end of docs/objectives.md translates its values",
    "beta": "When training on {reward}, the weight of the KL term is {kl_coef}",
    "epsilon cliprange clip_ratio": (
        "Give it to both {clip_low} and {clip_high}. Clipping needs {steps_per_rollout} or {rollout_epochs} above 1"
    ),
    "epsilon_high": "Use {clip_high}, or {ratio_max} for cispo",
    "scale_rewards norm_adv_by_std_in_grpo": "Use {scale} group_std, batch_std or none",
    "importance_sampling_level": "To train on {reward} with ratios of whole sequences, use {objective} gspo",
    "mask_truncated_completions": "Switch {train_on_truncated} off",
    "max_tool_calling_iterations": "Use {max_turns}, which counts the first reply too",
    "use_vllm vllm_mode vllm_server_host vllm_server_port": "Use {start_vllm} or {sampler_url}",
    "vllm_importance_sampling_correction vllm_importance_sampling_mode": "Use {correction} and {correction_clip}",
}
ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
