//! The Python package. The tests' bodies are in `tests/python`.

use test_kit::support::python;
use test_kit::{TestResult, tests};

tests! {
    [Capi, NoDriver] => [with_no_driver_it_imports_and_names_the_cause],
    [Capi, Driver] => [c_and_python_have_one_pool, checkpoints_load_or_raise],
    [Gpu, Capi, Python("torch"), Python("safetensors"), NoSanitizer] => [checkpoints_load_as_in_safetensors],
    [Capi, Sim] => [an_unfit_torch_is_told_what_to_do, the_command_runs_programs_as_python_does],
    // Triton comes with PyTorch's builds for CUDA, and has some of the headers.
    [Sim, Capi, Python("torch"), Python("triton")] => [torch_is_the_same_on_the_simulator],
    [Gpu, TwoDevices, Capi, Python("torch"), NoSanitizer] => [torchs_devices_are_the_same],
    [Gpu, Capi, Python("cupy"), NoSanitizer] => [cupy_runs_on_the_pool],
    [Gpu, Capi, Python("cupy"), Python("torch"), NoSanitizer] => [cupy_and_torch_share_the_pool_and_its_cap],
    [Gpu, Capi, Python("torch"), NoSanitizer] => [
        torch_runs_on_the_pool,
        a_late_call_is_told_what_to_do,
        torchs_variables_are_obeyed,
        torchs_accounts_are_the_same,
        torchs_streams_are_the_same,
        torchs_graphs_are_the_same,
        torchs_processes_are_the_same,
        torchs_nccl_is_the_same,
        torchs_compiler_is_the_same,
    ],
    [Gpu, Capi, Python("transformers"), Python("accelerate"), Python("lightning"), NoSanitizer] => [
        torchs_libraries_are_the_same,
    ],
}

fn with_no_driver_it_imports_and_names_the_cause() -> TestResult {
    python("package.py", "no_driver")
}

fn c_and_python_have_one_pool() -> TestResult {
    python("package.py", "one_pool")
}

fn checkpoints_load_or_raise() -> TestResult {
    python("checkpoints.py", "without_torch")
}

fn checkpoints_load_as_in_safetensors() -> TestResult {
    python("checkpoints.py", "as_load_file")?;
    python("checkpoints.py", "as_load_file_on_the_pool")
}

fn an_unfit_torch_is_told_what_to_do() -> TestResult {
    python("package.py", "unfit_torch")
}

fn the_command_runs_programs_as_python_does() -> TestResult {
    python("package.py", "command")
}

fn a_late_call_is_told_what_to_do() -> TestResult {
    python("package.py", "too_late")
}

fn torchs_variables_are_obeyed() -> TestResult {
    python("package.py", "torchs_variables")
}

fn cupy_runs_on_the_pool() -> TestResult {
    python("capi.py", "cupy_job")
}

fn cupy_and_torch_share_the_pool_and_its_cap() -> TestResult {
    python("capi.py", "both")
}

fn torch_runs_on_the_pool() -> TestResult {
    python("capi.py", "torch_job")
}

fn torchs_accounts_are_the_same() -> TestResult {
    python("torch_allocator.py", "accounts")
}

fn torchs_streams_are_the_same() -> TestResult {
    python("torch_allocator.py", "streams")
}

fn torchs_graphs_are_the_same() -> TestResult {
    python("torch_allocator.py", "graphs")
}

fn torchs_processes_are_the_same() -> TestResult {
    python("torch_allocator.py", "processes")
}

fn torchs_nccl_is_the_same() -> TestResult {
    python("torch_allocator.py", "nccl")
}

fn torchs_libraries_are_the_same() -> TestResult {
    python("torch_allocator.py", "libraries")
}

fn torchs_compiler_is_the_same() -> TestResult {
    python("torch_allocator.py", "compiling")
}

fn torchs_devices_are_the_same() -> TestResult {
    python("torch_allocator.py", "devices")
}

fn torch_is_the_same_on_the_simulator() -> TestResult {
    python("torch_simulated.py", "accounts,streams,graphs,processes,devices")
}
