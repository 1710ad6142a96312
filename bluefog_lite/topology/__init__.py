"""Graphs, weights and schedules: pure mathematics, with no torch and no communication."""

from bluefog_lite.topology.analysis import error_after, properties, rounds_to_error, spectral_gap
from bluefog_lite.topology.files import load, save
from bluefog_lite.topology.generators import (
    GetDynamicOnePeerSendRecvRanks,
    GetExp2DynamicSendRecvMachineRanks,
    GetInnerOuterExpo2DynamicSendRecvRanks,
    GetInnerOuterRingDynamicSendRecvRanks,
)
from bluefog_lite.topology.graphs import (
    ExponentialGraph,
    ExponentialTwoGraph,
    FullyConnectedGraph,
    GetRecvWeights,
    GetSendWeights,
    IsRegularGraph,
    IsTopologyEquivalent,
    MeshGrid2DGraph,
    RingGraph,
    StarGraph,
    SymmetricExponentialGraph,
)
from bluefog_lite.topology.named import build, names
from bluefog_lite.topology.projection import Projection
from bluefog_lite.topology.schedule import Round, Schedule
from bluefog_lite.topology.weight_rules import two_level, weighted

__all__ = [
    "ExponentialGraph",
    "ExponentialTwoGraph",
    "FullyConnectedGraph",
    "GetDynamicOnePeerSendRecvRanks",
    "GetExp2DynamicSendRecvMachineRanks",
    "GetInnerOuterExpo2DynamicSendRecvRanks",
    "GetInnerOuterRingDynamicSendRecvRanks",
    "GetRecvWeights",
    "GetSendWeights",
    "IsRegularGraph",
    "IsTopologyEquivalent",
    "MeshGrid2DGraph",
    "Projection",
    "RingGraph",
    "Round",
    "Schedule",
    "StarGraph",
    "SymmetricExponentialGraph",
    "build",
    "error_after",
    "load",
    "names",
    "properties",
    "rounds_to_error",
    "save",
    "spectral_gap",
    "two_level",
    "weighted",
]
