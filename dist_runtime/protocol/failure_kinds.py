"""Whose fault an error is: the app's, the node's or another rank's. It does not import torch.

The exception's type decides where it can. But torch raises most errors of CUDA, HIP and NCCL as a plain
RuntimeError, and NCCL's watchdog leaves only text, so for those the message decides.
"""

import re
from collections.abc import Iterator

from dist_runtime.errors import CheckpointError, PeerCheckpointError, RendezvousError, StartupError
from dist_runtime.record.status import Kind

MEMORY_CURE = "Raise hydra.launcher.mem_gb."

# The first row that matches counts. A row holds alternatives, as regular expressions.
_WAITS: list[tuple[Kind, list[str]]] = [
    ("hang", [r"Timed out waiting \d+ms for", "collective operation timeout", "Operation timed out!"]),
    ("hang", ["watchdog got stuck", "ProcessGroupNCCL watchdog hang"]),
    ("echo", ["(?s)ncclSystemError.*Connection refused", "due to collective timeout or exception"]),
    ("echo", ["Connection (reset|closed) by (remote )?peer", "Broken pipe", "Connection was likely closed"]),
    ("echo", ["Socket closed", "gloo/transport/tcp/pair"]),
    ("echo", ["ncclRemoteError", "remote process exited", "NCCL communicator was aborted"]),
    ("kill", [r"DataLoader worker .* (is killed by signal|exited unexpectedly$)"]),
    ("rendezvous", ["connectFullMesh"]),
]
_GPU_ERRORS: list[tuple[Kind, list[str]]] = [
    # The driver does not start, or the hardware has failed.
    ("gpus", ["No (CUDA|HIP) GPUs are available", "no (CUDA|ROCm)-capable device", "hipErrorNoDevice"]),
    ("gpus", [r"Unexpected error from (cuda|hip)GetDeviceCount", "system not yet initialized"]),
    (
        "gpus",
        ["Found no NVIDIA driver", "driver on your system is too old", "driver version is insufficient"],
    ),
    ("gpus", ["(CUDA|HIP) driver initialization failed", "(CUDA|HIP) unknown error"]),
    ("gpus", ["unsupported display driver", "forward compatibility was attempted"]),
    (
        "gpus",
        [
            "are busy or unavailable",
            "uncorrectable (ECC|NVLink) error",
            "ErrorECC(Uncorrectable|NotCorrectable)",
        ],
    ),
    ("gpus", ["peer GPU memory over nvlink or a hardware error", "GPU Hang"]),
    # The program asked for something that no node would grant.
    (
        "exception",
        ["(CUDA|HIP) out of memory", r"_STATUS_(ALLOC_FAILED|NOT_SUPPORTED|INVALID_VALUE|BAD_PARAM)"],
    ),
    ("exception", ["miopenStatus(AllocFailed|BadParm|InvalidValue|NotImplemented|UnsupportedOp)"]),
    ("exception", ["ncclInvalid(Usage|Argument)", "NCCL Error [45]:", "invalid device (ordinal|function)"]),
    ("exception", [r"(CUDA|HIP)(\]:| error:).*(invalid (configuration )?argument|initialization error)"]),
    ("exception", ["hipErrorInvalid(Device|Value|Configuration)", "no kernel image is available"]),
    ("exception", ["too many resources requested", "stream is capturing", "error during capture"]),
    ("exception", ["(?s)in pin memory thread.*out of memory"]),
    # Not torch's allocator: there was no room for a context or a communicator.
    (
        "gpus",
        [r"(?s)\b(CUDA|Cuda|HIP|Hip|NCCL).*out of memory", "hipErrorOutOfMemory", "Failed to CUDA calloc"],
    ),
    # A kernel went wrong, which is most often a bug.
    ("fault", ["device-side assert triggered", "illegal (memory access|instruction)", "misaligned address"]),
    ("fault", ["hipError(IllegalAddress|Assert)", "Memory access fault by GPU"]),
    (
        "cuda",
        [r"(CUDA|HIP|NCCL|cuDNN|cuFFT|cusolver) (driver )?[Ee]rror", r"Triton Error \[", r"nccl\w+Error"],
    ),
    ("cuda", [r"(CU|HIP)[A-Z]+_STATUS_", "miopenStatus", "rocblas_status_"]),
]
OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory|CUDA calloc")


def of_exception(error: BaseException) -> Kind:
    """The kind of an error, or else that of its cause: Hydra, torch.compile and our saves wrap errors."""
    return next(filter(None, map(_of_one, causes(error))), "exception")


def of_message(text: str) -> Kind | None:
    """The kind of an error's message, or None if we do not know it."""
    return _first_match(_WAITS, text) or _first_match(_GPU_ERRORS, text)


def is_from_a_gpu(error: BaseException) -> bool:
    """Whether the error or its cause is one of CUDA, HIP or their libraries."""
    return any(
        isinstance(each, RuntimeError) and _first_match(_GPU_ERRORS, str(each)) for each in causes(error)
    )


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, what it was raised from, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _of_one(error: BaseException) -> Kind | None:
    if isinstance(error, StartupError):
        return "rendezvous" if isinstance(error, RendezvousError) else "setup"
    if isinstance(error, PeerCheckpointError):
        return "echo"
    if isinstance(error, CheckpointError):
        return "hang" if _is_torchs(error.__cause__, "DistStoreError") else None
    if _is_torchs(error, "OutOfMemoryError"):
        return "exception"
    if _is_torchs(error, "DistNetworkError", "DistStoreError"):
        return _first_match(_WAITS, str(error)) or "rendezvous"
    if _is_torchs(error, "AcceleratorError", "CudaError"):
        return _first_match(_GPU_ERRORS, str(error)) or "cuda"
    if not isinstance(error, RuntimeError):
        return None
    try:
        return of_message(str(error))
    except Exception:  # the app's own __str__
        return None


def _is_torchs(error: BaseException | None, *names: str) -> bool:
    return any(kind.__name__ in names and kind.__module__.startswith("torch") for kind in type(error).__mro__)


def _first_match(rows: list[tuple[Kind, list[str]]], text: str) -> Kind | None:
    return next((kind for kind, patterns in rows if any(re.search(each, text) for each in patterns)), None)
