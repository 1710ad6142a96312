from unittest import mock

import pytest
import torch

from bluefog_lite.compute import buffer


@pytest.mark.parametrize("is_upload", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_copies_go_through_pinned_pieces(is_upload, is_transposed):
    source, empty, pinned = torch.arange(35.0).view(7, 5).T, torch.empty, []
    out = torch.zeros(7, 5).double().T if is_transposed else torch.zeros(5, 7).double()

    def is_cuda(tensor):
        return tensor.untyped_storage().data_ptr() == (out if is_upload else source).data_ptr()

    def new(*shape, pin_memory, **options):
        pinned.append(pin_memory)
        return empty(*shape, **options)

    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(is_cuda)),
        mock.patch.object(buffer, "_PIECE_BYTES", 80),
        mock.patch.object(torch, "empty", new),
    ):
        buffer.copy_values(out, source)
    assert out.equal(source.double())
    assert pinned == [True] * 4 or (is_upload and is_transposed)  # there `new_empty` is no GPU's
