"""Groups for the tests, and the inputs of their members."""

from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh

import bluefog_lite as bf
from tests.support.data import of_rank


def grid(width):
    """Return this rank's row and column, if the ranks stand in rows of this width."""
    row, column = divmod(bf.rank(), width)
    ranks = torch.arange(bf.size()).view(-1, width)
    return bf.new_group(ranks[row].tolist()), bf.new_group(ranks[:, column].tolist())


def group_in_order(ranks):
    """Only a mesh keeps its order. A real one would need a process for each rank."""
    return bf.new_group(mock.Mock(spec=DeviceMesh, ndim=1, mesh=torch.tensor(ranks)))


def inputs_of(group, *shape, **options):
    """Stack what `mine` gives on each member."""
    ranks = range(bf.size()) if group is None else group.ranks
    return torch.stack([of_rank(rank, *shape, **options) for rank in ranks])


def row_of(matrix, group, inputs):
    """Return this rank's part of the dense product WX."""
    return torch.as_tensor(matrix)[bf.rank(group)] @ inputs
