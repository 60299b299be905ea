import pytest
import torch

from flashover.digests import digest, row_digests


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(0, 4), (5,), (5, 7), (3, 2, 4, 6)])
def test_row_digests_are_those_of_the_rows(shape, dtype):
    rows = (255 * torch.rand(*shape, 2)).to(dtype)[..., 0]
    labels = [None, 1, 2, 3, 4][: len(rows)]
    assert row_digests(rows) == [digest(row) for row in rows]
    assert row_digests(rows, labels) == list(map(digest, rows, labels))
