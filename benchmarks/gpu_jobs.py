"""Starts jobs on this machine's GPUs, also with several ranks on one. It needs nothing installed.

With REHEARSE=1 the same programs run on the CPU, which shows that they work and nothing more.
"""

import os
import sys

IS_REHEARSAL = os.environ.get("REHEARSE") == "1"
_THROUGH_SOCKETS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}


def count_gpus() -> int:
    import torch

    if not (IS_REHEARSAL or torch.cuda.device_count()):
        raise SystemExit("there is no GPU, or this torch has no CUDA")
    return 1 if IS_REHEARSAL else torch.cuda.device_count()


def bfrun(ranks: int, *flags: str) -> list[str]:
    launcher = [sys.executable, "-m", "bluefog_lite.cli.bfrun"]
    return [*launcher, "-np", str(ranks), "--backend", "tls", *flags]


def join(may_share: bool = True, **options):
    """Join the job, and return this rank's device.

    NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It then uses sockets.
    """
    import torch

    import bluefog_lite as bf

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if may_share and int(os.environ["WORLD_SIZE"]) > count_gpus():
        os.environ.update(_THROUGH_SOCKETS, NCCL_HOSTID=f"rank-{os.environ['RANK']}")
    bf.init(**options)
    if IS_REHEARSAL:
        return torch.device("cpu")
    torch.cuda.set_device(bf.device())
    return bf.device()
