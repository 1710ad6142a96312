"""Topologies: which ranks send to which, and with what weights they average what they receive.

This package is pure mathematics, with no torch and no communication. Start with `schedule`.

- `schedule` defines `Round` and `Schedule`, the form that every topology is converted to.
- `families` computes edges and weights. `named` builds the topologies that have a name, and
  `bluefog` has the functions of the original Bluefog.
- `healing` adapts a topology to the loss of ranks.
- `analysis` and `plots` show how fast a topology mixes, and what it costs.
- `network` describes the links between hosts, and `auto` chooses a topology for them.
- `io` reads and writes the files of topologies and networks.
"""

from bluefog_lite.topology.analysis import (
    error_after,
    properties,
    rounds_to_error,
    spectral_gap,
)
from bluefog_lite.topology.auto.choice import Choice, choose
from bluefog_lite.topology.bluefog import (
    ExponentialGraph,
    ExponentialTwoGraph,
    FullyConnectedGraph,
    GetDynamicOnePeerSendRecvRanks,
    GetExp2DynamicSendRecvMachineRanks,
    GetInnerOuterExpo2DynamicSendRecvRanks,
    GetInnerOuterRingDynamicSendRecvRanks,
    GetRecvWeights,
    GetSendWeights,
    IsRegularGraph,
    IsTopologyEquivalent,
    MeshGrid2DGraph,
    RingGraph,
    StarGraph,
    SymmetricExponentialGraph,
)
from bluefog_lite.topology.families import two_level, weighted
from bluefog_lite.topology.io.files import load, save
from bluefog_lite.topology.io.network_files import load_network
from bluefog_lite.topology.named import build, names
from bluefog_lite.topology.network import Network
from bluefog_lite.topology.projection import Projection
from bluefog_lite.topology.schedule import Round, Schedule

__all__ = [
    "Choice",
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
    "Network",
    "Projection",
    "RingGraph",
    "Round",
    "Schedule",
    "StarGraph",
    "SymmetricExponentialGraph",
    "build",
    "choose",
    "error_after",
    "load",
    "load_network",
    "names",
    "properties",
    "rounds_to_error",
    "save",
    "spectral_gap",
    "two_level",
    "weighted",
]
