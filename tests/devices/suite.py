"""Which of the other tests run on a device too."""

STANDIN = "standin"

SUITE = [
    "devices/on_device",
    *("capture/test_checkpointing.py", "capture/test_programs.py"),
    *("capture/test_torch_backward.py", "replay/test_optimisers.py", "replay/test_refusals.py"),
    *("replay/test_unrecorded_draws.py", "replay/test_values.py"),
    *("analysis/test_cost.py", "analysis/test_diff.py", "analysis/test_nonfinite.py"),
    *("storage/test_trace_files.py", "memory/test_memory_files.py", "trie/test_watch.py"),
    "training/test_healthy.py",
    "training/test_stopping.py::test_it_stops_with_the_state_of_an_unwatched_run",
    "training/test_stopping.py::test_values_come_back_as_they_were_through_dropout_and_batch_norm",
    "memory/test_torch_memory.py::test_the_peak_of_a_training_step_is_the_profilers[{}-True]",
    "memory/test_torch_memory.py::test_roles_in_a_training_step",
    "memory/test_torch_memory.py::test_what_is_saved_is_what_autograds_hooks_see",
    "memory/test_torch_memory.py::test_advice_names_the_scopes_that_save_most",
]

# Parts of tests' ids.
CPU_ONLY = [
    # Their programs fail on a device with no trace too: they need NumPy's memory, or CPU tensors.
    *("packed_lstm", "numpy_into_torch", "numpy_round_trip"),
    *("moves_the_stream_on[<lambda>5", "moves_the_stream_on[<lambda>6"),
    *("an_unseeded_generator_refuses[reseeded]", "replay_from_any_state[<lambda>3]"),
    *("without_weights_no_data_is_stored", "viewed_and_saved_again_without_pytorch"),
    *("test_memory_files.py::test_each_versions_sample_opens", "leaves_the_loader_out"),
    # They expect the CPU's name or ops.
    *("a_wider_layer_changes", "new_random_weights[options4", "new_random_weights[options5"),
    *("adams_floats_are_pointed_out", "device-cpu-meta", "the_branch_that_is_most_like_it"),
    "a_layer_keeps_its_fast_path",
    # The stand-in has no sparse tensors.
    "a_changed_sparse_weight",
]
