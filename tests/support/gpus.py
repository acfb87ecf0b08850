"""What is done differently on a real GPU and on the stand-in (tests/gpu-lab/README.md)."""

import os

import torch

IS_STAND_IN = "GPU_LAB_GPUS" in os.environ
if IS_STAND_IN:
    import gpu_lab


def start_a_long_kernel():
    if IS_STAND_IN:
        gpu_lab.occupy(0.05)
    else:
        torch.cuda._sleep(10**8)


def trigger_an_assert(device):
    values, index = torch.ones(2, device=device), torch.tensor([5], device=device)
    if IS_STAND_IN:
        gpu_lab.fail(gpu_lab.DEVICE_SIDE_ASSERT)
    values[index].item()


def read_an_illegal_address(device):
    storage = torch._C._construct_storage_from_data_pointer(4096, device, 4096)
    torch.empty(0, device=device).set_(storage).sum().item()
