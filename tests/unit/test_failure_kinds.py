"""Whose fault an error is, from whole messages as torch, NCCL, Triton and ROCm word them."""

import signal

import pytest
import torch
import torch.distributed as dist
from hydra.errors import InstantiationException

from dist_runtime.errors import CheckpointError, PeerCheckpointError, RendezvousError, StartupError
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.native_errors import TAIL_BYTES, last_error
from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Exited
from dist_runtime.system.files import read_tail
from dist_runtime.worker.failures import describe_failure


def runtime(text, api="CUDA"):
    launch_blocking = "AMD_SERIALIZE_KERNEL=3" if api == "HIP" else "CUDA_LAUNCH_BLOCKING=1"
    return (
        f"{api} error: {text}\n{api} kernel errors might be asynchronously reported at some other API call, so the "
        f"stacktrace below might be incorrect.\nFor debugging consider passing {launch_blocking}\n"
        f"Compile with `TORCH_USE_{api}_DSA` to enable device-side assertions.\n"
    )


def nccl(summary, explanation, last_error=""):
    return (
        f"NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:77, {summary} (run with NCCL_DEBUG=INFO "
        f"for details), NCCL version 2.27.3\n{explanation}\nLast error:\n{last_error}"
    )


def counting(reason):
    return (
        "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
        f"NumCudaDevices() that might have already set an error? {reason}"
    )


ECC = runtime("uncorrectable ECC error encountered")
CUDA_FAILED = ("unhandled cuda error", "ncclUnhandledCudaError: Call to CUDA function failed.")
SYSTEM_FAILED = (
    "unhandled system error",
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.",
)
TIMEOUT = (
    "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4, OpType=BROADCAST, NumelIn=112, "
    "NumelOut=112, Timeout(ms)=1800000) ran for 1800011 milliseconds before timing out."
)
MESSAGES = {
    "gpus": [
        ECC,
        runtime("uncorrectable NVLink error detected during the execution"),
        runtime("CUDA-capable device(s) is/are busy or unavailable"),
        runtime("out of memory"),
        runtime("out of memory", "HIP"),
        runtime("uncorrectable ECC error encountered", "HIP"),
        runtime("no ROCm-capable device is detected", "HIP"),
        "No CUDA GPUs are available",
        "No HIP GPUs are available",
        counting("Error 802: system not yet initialized"),
        counting("Error 101: invalid device ordinal"),
        counting("Error 2: out of memory"),
        "CUDA driver initialization failed, you might not have a CUDA gpu.",
        nccl(*CUDA_FAILED, "Cuda failure 2 'out of memory'"),
        nccl(*CUDA_FAILED, "Failed to CUDA calloc 10485760 bytes"),
        "Triton Error [CUDA]: uncorrectable ECC error encountered",
    ],
    "cuda": [
        runtime("unspecified launch failure"),
        runtime("unknown error"),
        runtime("hipErrorLaunchFailure", "HIP"),
        "NCCL Error 1: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "NCCL Error 2: unhandled system error (run with NCCL_DEBUG=INFO for details)",
        nccl(*CUDA_FAILED, "Cuda failure 999 'unknown error'"),
        nccl(*SYSTEM_FAILED, "Call to ibv_modify_qp failed with error Network is unreachable"),
        "Triton Error [CUDA]: unspecified launch failure",
        "Triton Error [HIP]:  Code: 719, Messsage: unspecified launch failure",
        "miopenStatusUnknownError",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
    ],
    "fault": [
        runtime("device-side assert triggered"),
        runtime("an illegal memory access was encountered"),
        runtime("an illegal memory access was encountered", "HIP"),
        runtime("misaligned address"),
        "Triton Error [CUDA]: an illegal memory access was encountered",
    ],
    "exception": [
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.11 GiB of which 1.2 GiB is free.",
        "HIP out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 63.98 GiB of which 0 bytes is free.",
        runtime("invalid device ordinal"),
        runtime("invalid device ordinal", "HIP"),
        runtime("invalid configuration argument"),
        runtime("no kernel image is available for execution on the device"),
        "Caught RuntimeError in DataLoader worker process 0.\nRuntimeError: " + runtime("initialization error"),
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
        "miopenStatusBadParm",
        nccl("invalid usage", "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.", "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 10"),
        "NCCL Error 5: invalid usage (run with NCCL_DEBUG=WARN for details)",
        "Triton Error [CUDA]: invalid argument",
        "Caught RuntimeError in pin memory thread for device 0.\nRuntimeError: " + runtime("out of memory"),
        "my queue ran out of memory",
    ],
    "echo": [
        nccl("remote process exited or there was a network error", "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely."),
        "NCCL Error 6: remote process exited or there was a network error",
        nccl(*SYSTEM_FAILED, "socketStartConnect: Connect to 10.0.0.2<40215> failed : Connection refused"),
    ],
    "hang": [TIMEOUT, "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 3000ms for recv operation"],
    "kill": ["DataLoader worker (pid 7) is killed by signal: Killed."],
}  # fmt: skip


@pytest.mark.parametrize("kind", MESSAGES)
def test_kinds_of_message(kind):
    found = {text: describe_failure(RuntimeError(text), 0).kind for text in MESSAGES[kind]}
    assert found == dict.fromkeys(MESSAGES[kind], kind)


def raised_from(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ValueError(ECC), "exception"),
        (torch.OutOfMemoryError(runtime("out of memory")), "exception"),
        (dist.DistNetworkError("failed to recv, got 0 bytes"), "rendezvous"),
        (dist.DistNetworkError("Connection reset by peer"), "echo"),
        (RendezvousError("Ranks [1] did not call init()"), "rendezvous"),
        (StartupError("torch sees 1"), "setup"),
        (raised_from(InstantiationException("Error in call to target"), RuntimeError(ECC)), "gpus"),
        (raised_from(CheckpointError("Saving failed on rank 0"), RuntimeError(ECC)), "gpus"),
        (raised_from(CheckpointError("Saving timed out"), dist.DistStoreError("wait timeout")), "hang"),
        (CheckpointError("Saving in /data/Broken pipe failed on rank 0: OSError"), "exception"),
        (PeerCheckpointError(f"Saving failed on rank 1: {ECC}"), "echo"),
    ],
)
def test_the_type_comes_first(error, kind):
    assert describe_failure(error, 0).kind == kind


def test_a_rank_that_has_trained_has_used_up_the_memory_itself(monkeypatch):
    monkeypatch.setattr(progress, "own", progress.ProgressCounters())
    progress.own.beat(1)
    assert describe_failure(RuntimeError(runtime("out of memory")), 0).kind == "exception"
    assert describe_failure(RuntimeError(ECC), 0).kind == "gpus"


def aborted(text):
    return (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  [PG ID 0 PG GUID 0(default_pg) Rank 3] Process group watchdog thread terminated with exception: {text}\n"
        "Exception raised from checkTimeout at /pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:632 (most recent call first):\n"
        "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96 (0x7f5a9616c1b6 in libc10.so)\n"
    )


@pytest.mark.parametrize(
    ("stderr", "kind", "words"),
    [
        (aborted(TIMEOUT) + aborted(ECC), "gpus", ": NCCL's watchdog saw CUDA error: uncorrectable ECC error encountered"),
        (aborted(TIMEOUT), "hang", "ran for 1800011 milliseconds before timing out."),
        (aborted(MESSAGES["echo"][0]), "echo", "NCCL version 2.27.3"),
        (aborted(nccl(*SYSTEM_FAILED)), "cuda", "NCCL version 2.27.3"),
        ("[rank1]:[F1225 19:03:48.09 ProcessGroupNCCL.cpp:1669] [PG ID 0 Rank 1] ProcessGroupNCCL's watchdog got stuck", "hang", "got stuck"),
        ("Memory access fault by GPU node-2 (Agent handle: 0x55) on address 0x7f. Reason: Unknown.\n", "fault", "Reason: Unknown."),
        ("  what():  vector::_M_range_check \udcff\n", "fault", "_M_range_check \ufffd"),
        ("loss 0.3\n", "hang", "was killed by SIGABRT"),
    ],
)  # fmt: skip
def test_an_abort_is_judged_by_what_it_printed(stderr, kind, words):
    native_error = last_error(stderr.encode(errors="surrogateescape"))
    state = AttemptState(world_size=1)
    state.hear(0, "a", Exited(-signal.SIGABRT, "Thread 0x1", was_idle=True, native_error=native_error))
    assert state.cause.kind == kind
    assert state.cause.what.endswith(words)
    assert "frame #0" not in state.cause.report


def test_an_earlier_attempts_abort_is_not_read_again(tmp_path):
    (log := tmp_path / "rank1.log").write_text(aborted(ECC) + "loss 0.3\n")
    assert read_tail(log, TAIL_BYTES, len(aborted(ECC))) == b"loss 0.3\n"


@pytest.mark.parametrize("text", ["The data server is busy or unavailable", "SHIPS cache is out of memory"])
def test_an_apps_own_words_blame_no_gpu(text):
    assert describe_failure(RuntimeError(text), 0).kind == "exception"


def test_a_run_without_gpus_blames_none():
    assert describe_failure(RuntimeError(ECC), 0, has_gpus=False).kind == "exception"
