from bluefog.torch import mpi_ops, optimizers, topology_util, utility  # noqa: F401
from bluefog_lite import *  # noqa: F403
