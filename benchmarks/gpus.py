"""Times the CUDA kernel against a copy and torch, and the exchange against torch.distributed.

It needs a GPU and the extra [cuda12] or [cuda13]. The exchange needs two GPUs.
"""

import argparse
import tempfile

from harness import SIZES, duration, print_table, report, run_job, time_interleaved, verdict

KERNEL_BYTES = 256 << 20  # far more than a GPU's cache
OURS, COPY = "bluefog-lite", "one copy"


def timed(contenders: dict, repeats: int) -> dict:
    import torch

    return time_interleaved(contenders, repeats, end_batch=torch.cuda.synchronize)


def kernel(dtype_name: str, count: int, repeats: int) -> dict:
    import torch

    import bluefog_lite as bf
    from bluefog_lite.compute.gpu import Gpu
    from bluefog_lite.compute.mixing import factors

    gpu, dtype = Gpu(bf.device()), getattr(torch, dtype_name)
    with gpu.working():
        out, *inputs = torch.randn(
            count + 1, KERNEL_BYTES // dtype.itemsize, dtype=dtype, device=gpu.device
        )
        flat, flats = out.view(torch.uint8), [each.view(torch.uint8) for each in inputs]
        weights = factors([1 / count] * count)

        def by_torch() -> None:
            torch.lerp(*inputs[:2], 0.5, out=out)
            for index, each in enumerate(inputs[2:], 3):
                out.lerp_(each, 1 / index)

        contenders = {
            OURS: lambda: gpu.mix(flat, flats, weights, dtype),
            "torch's operations": by_torch,
            COPY: lambda: out.copy_(inputs[0]),
        }
        return timed(contenders, repeats)


def exchange(size: str, repeats: int) -> dict:
    import torch
    import torch.distributed as dist

    import bluefog_lite as bf

    x = torch.randn(SIZES[size] // 4, device=bf.device())
    inbox, out, total = torch.empty_like(x), torch.empty_like(x), torch.zeros_like(x)
    after, before = ((bf.rank() + shift) % bf.size() for shift in (1, -1))

    def by_hand() -> torch.Tensor:
        calls = [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, inbox, before)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        return torch.lerp(x, inbox, 0.5, out=out)

    torch.testing.assert_close(bf.neighbor_allreduce(x), by_hand())
    assert bf.nccl_built()
    contenders = {
        "`bf.neighbor_allreduce`": lambda: bf.neighbor_allreduce(x),
        "torch.distributed, by hand": by_hand,
        "`bf.allreduce_`": lambda: bf.allreduce_(total),
        "`dist.all_reduce`": lambda: dist.all_reduce(total),
    }
    return timed(contenders, repeats)


def worker(folder: str, repeats: int) -> None:
    import torch
    import torch.distributed as dist

    import bluefog_lite as bf

    bf.init("directed_ring")
    torch.cuda.set_device(bf.device())
    if bf.size() == 1:
        types = ("float32", "float64", "float16", "bfloat16")
        report({f"{t} {count}": kernel(t, count, repeats) for t in types for count in (2, 4)})
        return
    dist.init_process_group("nccl", f"file://{folder}/store", rank=bf.rank(), world_size=bf.size())
    report({size: exchange(size, repeats) for size in SIZES})
    dist.destroy_process_group()


def main(repeats: int) -> None:
    import torch

    if not (gpus := torch.cuda.device_count()):
        raise SystemExit("there is no GPU, or this torch has no CUDA")
    print(f"{gpus} × {torch.cuda.get_device_name()}; torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for case, times in run_job(1, __file__, folder, f"--repeats={repeats}").items():
            dtype, count = case.split()
            share = (int(count) + 1) / times[OURS] / (2 / times[COPY])  # of bytes read and written
            rows.append([dtype, count, *map(duration, times.values())])
            rows[-1] += [f"{share:.0%}", verdict(share >= 0.85)]
        print_table(
            ["Type", "Inputs of 256 MiB", *times, "Of the copy's bandwidth", "Aim: 85%"], rows
        )
        if gpus == 1:
            print("The exchange is left out: it needs two GPUs.")
            return
        sizes = run_job(gpus, __file__, folder, f"--repeats={repeats}")
    names = sizes["4 KiB"]
    rows = [[name, *(duration(each[name]) for each in sizes.values())] for name in names]
    print_table([f"{gpus} ranks, one peer", *sizes], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(arguments.worker, arguments.repeats) if arguments.worker else main(arguments.repeats)
