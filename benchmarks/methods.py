"""The methods, the links and the length of the runs that `time_to_loss.py` compares."""

from typing import NamedTuple

from record import Link

STEPS, HOSTS, SEEDS = 400, 8, (1, 2)
ONE_BIT_RANKS, MEANS_RANKS = (8, 4), (8, 4, 32)
OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
LINKS = {"fast": Link(500, 1), "slow": Link(40, 10), "slowest": Link(4, 40)}


class Method(NamedTuple):
    """A trainer with its options.

    Attributes:
        knob: The option that is tuned beside the rate.
        is_linear: Whether the ranks together compute what one rank does with the global batch.
        shrinkage: The factor by which the bytes are divided and the bandwidth is multiplied. It
            stands in for torchft's 8-bit quantization, which needs a GPU, at no cost in loss.
    """

    title: str
    trainer: str
    setting: dict
    knob: str | None = None
    is_linear: bool = False
    shrinkage: int = 1

    @property
    def is_ours(self) -> bool:
        return self.trainer == "ours"


def ours(title: str, **setting) -> Method:
    return Method(f"bluefog-lite, {title}", "ours", setting)


def _sparse_loco(period: int) -> Method:
    return Method(f"SparseLoCo, H = {period}", "sparse_loco", {"period": period}, "outer_rate")


def _diloco(name: str, **setting) -> Method:
    title = f"{name}, H = {setting['period']}, as if in 8 bits"
    return Method(title, "diloco", setting, "outer", shrinkage=4)


ALONE = Method("No communication", "alone", {})
DDP = Method("DDP", "ddp", {}, is_linear=True)
ONE_BIT = ours("1 bit", compression="1bit")
MEANS = ours("4-bit means", algorithm="gradient_allreduce", compression="4bit")
AUTO = ours('"auto"', compression="auto")

# The likely winners come first, because a peer that cannot beat them is not searched.
PEERS = {
    "ddp": DDP,
    "sparseloco10": _sparse_loco(10),
    "powersgd32": Method("PowerSGD, rank 32", "powersgd", {"rank": 32}, is_linear=True),
    "sparseloco5": _sparse_loco(5),
    "powersgd8": Method("PowerSGD, rank 8", "powersgd", {"rank": 8}, is_linear=True),
    "diloco": _diloco("DiLoCo", period=10),
    "decent": Method("Decent-DP", "decent_dp", {}),
    "streaming": _diloco("Streaming DiLoCo", period=20, fragments=2, delay=4),
    "demo": Method("DeMo", "demo", {}),
}
OURS = {
    "1bit": ONE_BIT,
    "means4": MEANS,
    "lowrank": ours("low rank, 4%", compression="lowrank:0.04"),
    "lowrank-delay": ours(
        "low rank, 10%, delay 1", compression="lowrank:0.1", local_steps=2, fragments=2, delay=1
    ),
    "outer": ours(
        "outer, 2 bits, H = 10, delay 1",
        compression="2bit",
        topology="full",
        local_steps=10,
        fragments=10,
        delay=1,
        outer_optimizer={"lr": 0.7, "momentum": 0.6, "nesterov": True},
    ),
    "local": ours(
        "1 bit, full, H = 6, delay 1",
        compression="1bit",
        topology="full",
        local_steps=6,
        fragments=6,
        delay=1,
    ),
    "1bit-delay": ours("1 bit, delay 1", compression="1bit", delay=1, local_steps=2),
    "1bit-full": ours("1 bit, full", compression="1bit", topology="full"),
    "means2": ours("2-bit means", algorithm="gradient_allreduce", compression="2bit"),
    "auto": AUTO,
}
METHODS = PEERS | OURS
