import pytest
import torch

from dist_runtime.rank.checkpoint.digests import of_tensors


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [2, 7, 40_000])
def test_a_checksum_tells_signs_order_and_single_values_apart(dtype, size):
    values = (torch.arange(size) % 100 + 1).to(dtype)
    changed = values.clone()
    changed[size // 2] = 0
    others = [-values, values.flip(0), changed, values.view(1, -1), values[:0], values.to_sparse()]
    unaligned = torch.cat([values[:1], values])[1:]
    first, same, *rest = of_tensors([values, unaligned, *others])
    assert first == same
    assert len({first, *rest}) == 1 + len(others)
