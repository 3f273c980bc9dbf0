"""Cases that repeat a check under one more strategy or setting. They run with `scripts/test.sh --thorough`."""

import re

_RELATIVES = "qwen3|qwen3_5_moe|qwen3_vl|glm4|glm4_moe|granite4_dense|gemma2"  # each of another family that is tested
_TOWERS = "qwen3_5-(lora-)?(zero2|fsdp2)|gemma3-(lora-)?zero2"
_CASES = {
    "test_equals_one_process": (
        r"dpo-.*-2x2x2|dpo-.*(1|offload)-4x2|moe-fsdp2.*|tied-deep.*"
        r"|lora-(deepspeed_stage_2|fsdp2)-.*|kto_previous-(deepspeed_stage_(1|2_offload|3)|fsdp2)-.*"
        r"|cached-(deepspeed_stage_2|fsdp2)-.*|kto-deepspeed_stage_1-.*"
    ),
    "test_one_global_batch_ends_on_one_result": (
        r"\(1, '(ddp|deep|fsdp).*|\(1, 'auto', (110|400)\)|\(2, 'fsdp2.*|\(3, '(ddp|deep).*"
    ),
    "test_it_resumes_on_another_budget_and_other_ranks": r".*'(ddp|deep).*",
    "test_a_kill_while_saving_costs_only_the_steps_since_the_last_checkpoint": "ddp|deepspeed_stage_2",
    "test_sigterm_saves_says_why_and_resumes_exactly": "deepspeed_stage_3",
    "test_a_full_disk_leaves_the_previous_checkpoint": "deepspeed_stage_2",
    "test_lora_resumes_exactly": "ddp|deep.*|fsdp2",
    "test_a_new_learning_rate_is_applied": "ddp|deepspeed_stage_3",
    "test_a_non_finite_value_on_one_rank_stops_all_before_the_update": "(deep|fsdp).*SpoilLoss|.*3-SpoilGradient",
    "test_a_sharded_checkpoint_on_one_device_resumes_or_says_what_to_run": "deepspeed_stage_3",
    "test_two_torchrun_nodes_with_their_own_caches": "",
    "test_two_machines_with_no_launcher_give_the_codes_of_one": "",
    "test_four_ranks_with_three_validation_rows_of_one_label": "",
    "test_ranks_with_different_labels_equal_one_process": "1 and 5 of 8.*|one label each-zero.|an empty rank-ddp",
    "test_the_whole_command_ends_promptly_and_leaves_no_process": "(Die|PressCtrlC).*",
    "test_it_trains_resumes_and_exports_as_one_process_does": "qwen3_5-(ddp|.*2)|gemma4-deep.*|new tokens-.*",
    "test_a_run_that_is_stopped_anywhere_resumes_to_the_unbroken_one": "EarlyStopping (after|at).*|ReduceLROnPlateau.*",
    "test_a_store_that_breaks_at_any_write_loses_nothing": "deepspeed_stage_2",
    "test_it_is_the_same_on_any_layout": "deep.*|fsdp2",
    "test_bf16_stays_finite_and_counts_past_256": "ddp.*|deepspeed_stage_3.*",
    "test_a_hugging_face_json_works_and_its_checkpoint_evaluates_anywhere": "",
    "test_a_slurm_job_of_one_task_uses_all_its_devices": "",
    "test_it_is_refused_in_bounded_memory": "line.json.gz",
    "test_a_reference_that_follows_the_policy_equals_a_plain_loop_and_resumes": ".*-3",
    "test_sharded_ranks_export_the_best_checkpoint_and_recall_it_on_resume": "deepspeed_stage_3",
    "test_a_rehearsal_changes_no_result": "deep.*|fsdp2",
    "test_stock_strategies_equal_one_process": "True-.*|False-(ddp|zero1)",
    "test_ranks_with_unequal_rows_one_label_or_none": "zero3",
    "test_dpo_on_a_users_loader_equals_one_process": "zero1|zero2",
    "test_lora_trains_in_half_precision_and_on_quantized_bases": r".*stage_2', '32-true.*",
    "test_it_trains_as_one_process_does": "deepspeed_stage_2|fsdp2",
    "test_lora_starts_at_zero": "deepspeed_stage_2|fsdp2",
    "test_any_checkpoint_exports_in_one_process_and_holds_only_what_trains": "(deepspeed_stage_2|fsdp2)-lora.*",
    "test_a_stopped_run_resumes_on_empty_disks": "ddp|deepspeed_stage_2",
    "test_a_stored_run_with_a_tower_ends_on_its_unbroken_weights": _TOWERS,
    "test_a_stored_run_with_a_tower_exports_the_weights_that_it_stopped_on": _TOWERS,
    "test_the_full_export_is_the_source_with_trained_weights": _RELATIVES,
    "test_the_adapter_attaches_to_the_source_and_merges_into_it": _RELATIVES,
    "test_rounding_alone_is_no_fault": rf".*-bf16-true|({_RELATIVES})-.*",
    "test_an_adapter_continues_from_pefts_own_log_probs": "loha|lokr|boft|hra|fourierft",
    "test_a_cached_model_needs_no_hub": "429",
    "test_a_kto_step_shows_the_tower_each_image_once_and_keeps_none": ".*lora.*",
    "test_the_reference_is_the_starting_point": ".*-DPO-.*",
    "test_training_goes_on_at_the_rate_that_lr_find_suggests": ".*-constant",
    "test_the_gpu_path_in_bf16_follows_the_padded_one_in_fp32": "qwen.|gemma|phi|phi3|gpt_neox",
    "test_a_run_trains_resumes_generates_and_exports": "cache|sharded_zero2|sharded_fsdp2",
    "test_the_reference_scores_each_row_once_over_all_ranks_and_epochs": "deepspeed_stage_1",
    "test_zero_3_resumes_exactly_with_another_sub_group_size": "1500-4000",
    "test_each_validation_logs_the_replies_of_its_weights": "deepspeed_stage_3",
}


def is_thorough(name):
    test, _, case = name.removesuffix("]").partition("[")
    return test in _CASES and re.fullmatch(_CASES[test], case) is not None
