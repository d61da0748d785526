"""The sample of the expensive tests that `make test` runs. `make test-slow` runs the others."""

from collections import defaultdict

QUICK_CASES = {
    "test_docs": {"reference_documents_every_public_name": 1},
    "checks/causes/test_causes": {
        "only_the_injected_cause_is_reported_and_its_fix_works": 16,
        "every_cause_has_a_case": 1,
    },
    "checks/examples/test_examples": {"correct_port_passes": 1, "faulty_port_is_different": 1},
    "checks/generated/test_generator": {"fault_is_deterministic_for_a_seed": 1},
    "checks/generated/test_sample": {"faulty_port_does_not_pass": 1},
    "checks/scripts/test_calls_before_training": {},
    "checks/scripts/test_correct_scripts": {"correct_variant_passes": 1},
    "checks/scripts/test_files": {"script_writes_are_redirected_to_the_scratch_directory": 1},
    "checks/scripts/test_gpu_scripts": {
        "findings_in_a_gpu_script_keep_their_source_lines": 1,
        "gpu_guards_are_detected": 16,
    },
    "checks/scripts/test_pairs": {
        "correct_port_passes_and_its_directory_is_unchanged": 2,
        "injected_fault_is_reported_at_its_stage": 1,
    },
    "checks/scripts/test_projects": {
        "command_forwards_arguments_and_writes_json_and_html": 1,
        "script_error_exits_with_code_2": 1,
    },
    "checks/scripts/test_script_causes": {
        "injected_cause_is_reported": 5,
        "script_findings_do_not_mention_check_port_arguments": 1,
        "every_script_cause_has_a_fault_case": 1,
    },
    "checks/scripts/test_trainings": {"correct_trainings_pass": 1},
    "checks/test_applications": {},
    "checks/test_copy_weights": {"outputs_match_after_the_copy": 5},
    "checks/test_correct_ports": {"correct_port_of_each_architecture_passes": 1},
    "checks/test_data": {"correct_port_passes_and_late_fault_is_detected": 1},
    "checks/test_equivalent_forms": {"permuted_custom_weight_requires_register_layer": 1},
    "checks/test_fashion_mnist": {},
    "checks/test_faults": {"injected_fault_is_reported_at_its_stage": 8},
    "checks/test_hidden_faults": {"accepted_epsilon_placement_does_not_mask_other_options": 1},
    "checks/test_initialization": {"glorot_instead_of_he_is_reported": 1},
    "checks/test_late_faults": {"fault_is_reported_at_its_first_step": 3},
    "checks/test_no_trace": {"ema_model_plateau_scheduler_and_checkpoints_are_unchanged": 1},
    "checks/test_onednn_guard": {"guard_is_reentrant_skips_other_convolutions_and_is_removed": 1},
    "checks/test_randomness": {"equal_rate_passes_and_slightly_different_rate_fails": 1},
    "checks/test_recordings": {
        "verify_port_returns_the_same_report_as_check_port": 1,
        "version_1_recording_from_tensorflow_2_15_verifies": 1,
        "version_2_recording_verifies": 1,
    },
    "checks/test_settings": {"mixed_precision_is_compared_in_float32": 1},
    "checks/test_tf_keras": {},
    "checks/test_verdicts": {
        "accepted_finding_is_listed_and_does_not_fail": 1,
        "custom_callback_side_effect_is_inconclusive": 1,
    },
    "conformance/test_check_stopper": {
        "correct_stopper_passes": 2,
        "fault_is_identified_and_its_snippet_fails_until_fixed": 6,
    },
    "isolation/sandbox/test_check": {"side_effects_are_no_obstacle_to_a_pass": 1},
    "isolation/sandbox/test_files": {"a_destructive_command_changes_nothing": 4},
    "isolation/sandbox/test_network": {"python_is_offline_from_the_first_step": 3},
    "isolation/sandbox/test_skipping": {
        "the_script_continues": 2,
        "the_blocked_line_is_a_dependency": 2,
    },
    "suite/recordings/test_recordings": {
        "format_version_1_from_tensorflow_2_15_verifies_as_that_release": 1,
        "comparing_recordings_detects_changes_between_releases": 1,
    },
    "suite/test_agreement": {"default_run_agrees_on_all_settings": 1},
    "suite/test_drift": {"amplified_rounding_passes": 1},
    "suite/test_workers": {},
    "torch_side/test_distributed": {"two_gloo_ranks_agree_and_report_errors": 1},
    "torch_side/test_optimizers": {"steps_equal_keras": 8, "a_saved_state_resumes_exactly": 17},
    "torch_side/test_trainer_callbacks": {
        "lightning_outcome_matches_replay": 2,
        "transformers_outcome_matches_replay": 1,
    },
    "translation/test_translate": {"generated_code_matches_report": 6},
}
"""For each expensive module, how many evenly spaced cases of which tests are quick."""


def list_slow_items(items, tests_directory):
    """Return the `items` of the expensive modules that are not in their module's sample."""
    cases = defaultdict(list)
    for item in items:
        module = item.path.relative_to(tests_directory).with_suffix("").as_posix()
        if module in QUICK_CASES and not item.get_closest_marker("slow"):
            cases[module, item.originalname.removeprefix("test_")].append(item)
    slow_items = []
    for (module, name), group in cases.items():
        count = QUICK_CASES[module].get(name, 0)
        quick_indices = {index * len(group) // count for index in range(count)}
        slow_items += [item for index, item in enumerate(group) if index not in quick_indices]
    return slow_items
