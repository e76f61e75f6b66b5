"""Give each option its topic. A command's help and docs/flags.md show the options in this order."""

TOPICS = {
    "Model and tokenizer": "model revision tokenizer chat_template template_options trust_remote_code device dtype",
    "Data": """data columns ignore_keys system max_length overlong limit data_weights shuffle metrics_by
        data_encoding method examples whole""",
    "Images": "image_options image_root train_tower",
    "The run": "task output overwrite steps epochs batch_size seed dry_run trackers log_tokens bitwise",
    "Rewards": "reward reward_weights missing_reward reward_timeout overlong_buffer overlong_penalty",
    "A model as the judge": "judge judge_model judge_prompt judge_concurrency",
    "Tools, environments and agents": "tools mcp env agent max_turns episode_timeout response_template",
    "Sampling": """group_size samples max_new_tokens temperature top_k top_p stop stop_tokens
        start_vllm sampler_url sampler_timeout sampler_int8""",
    "Rollouts": """steps_per_rollout rollout_epochs on_policy lag train_on_truncated
        dynamic_sampling dynamic_sampling_tries""",
    "Advantages": "advantage baseline scale scale_eps scale_ddof skip_zero_std singleton whiten gamma lam lam_returns",
    "The loss": """objective loss aggregation aggregation_length aggregation_denominator count_empty
        entropy_coef entropy_aggregation z_coef moe_aux_coef value_coef value_clip""",
    "Preference losses": """beta variant label_smoothing margin_shift reference_free length_normalize
        sft_coef sft_length_normalize desirable_weight undesirable_weight center_coef""",
    "Distillation": "teacher divergence mix divergence_temperature student_logprob_floor loss_clamp as_advantage",
    "Clipping the policy ratio (it is 1 unless a rollout feeds several steps)": """clip_low clip_high dual_clip
        ratio_keep gspo_grad ratio_min ratio_max tau_pos tau_neg dro_beta k_pos lambda_pos k_neg lambda_neg""",
    "The reference model and KL": """reference kl_coef kl_reward_coef kl_estimator kl_weight kl_grad
        kl_input_clamp kl_output_clamp track_kl""",
    "Mismatch between sampler and trainer": """correction correction_clip correction_keep correction_keep_level
        correction_normalize correction_numerator reject_bounds reject_stat reject_pool
        negative_drift_limit track_mismatch replay_support replay_routes""",
    "Optimiser": """lr value_lr warmup_steps warmup_ratio lr_decay min_lr optimizer weight_decay adam_betas adam_eps
        momentum max_grad_norm""",
    "LoRA and quantisation": """lora_rank lora_alpha lora_targets lora_tokens lora_whole lora_dropout merge_lora
        quantize quantize_others""",
    "Evaluation": "eval_data eval_split eval_every keep_best eval_samples eval_temperature pass_reward",
    "Checkpoints and resuming": "resume save_every keep_checkpoints save_dtype",
    "Speed and memory (results change only by rounding)": """micro_batch_tokens activation_checkpointing
        share_prefixes compile threads sampler_rows sampler_cache_gib""",
    "Several ranks, under torchrun": "shard expert_parallel replicas context_parallel rank_timeout gpu_gib",
    "The server": "host port api_key state_dir alias idle_seconds",
    "Limits of the server": "max_body_mib max_tokens max_queue max_models max_lora_rank max_samplers max_results",
    "The audit": "step live script set batches ranks family timeout",
    "Publishing": "push public",
    "Reports": "runs json html",
}
