"""Times the GPU kernels against a copy, an exchange against torch.distributed, and a training step.

`make bench-gpu` runs it. It needs torch with CUDA, and CuPy.
"""

import argparse
from functools import partial

import gpu_jobs
from gpu_jobs import IS_REHEARSAL
from harness import duration, print_table, report, run_job, time_interleaved, verdict

KERNEL_BYTES = 1 << 16 if IS_REHEARSAL else 256 << 20  # far more than a GPU's cache
SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20} | ({} if IS_REHEARSAL else {"100 MiB": 100 << 20})
OURS, COPY = "bluefog-lite", "one copy"


def timed(contenders: dict, repeats: int, seconds: float = 0.05) -> dict:
    import torch

    wait = bool if IS_REHEARSAL else torch.cuda.synchronize
    return time_interleaved(contenders, repeats, seconds, end_batch=wait)


def kernels(device, repeats: int) -> list[list]:
    """Return the name of each kernel, its time, and its share of a copy's bandwidth."""
    import torch

    from bluefog_lite.compute import sign
    from bluefog_lite.compute.fixed_point import narrowed
    from bluefog_lite.compute.gpu.kernels import mix
    from bluefog_lite.compute.mixing import Mixer, factors
    from bluefog_lite.compute.quantizer import Quantizer
    from bluefog_lite.compute.rotation import Rotation
    from bluefog_lite.compute.scattered import Scattered

    rows = []

    def measure(name: str, passes: float, aim: float | None, kernel) -> None:
        times = timed({OURS: kernel, COPY: lambda: out.copy_(inputs[0])}, repeats)
        rows.append([name, times[OURS], passes / times[OURS] / (2 / times[COPY]), aim])

    for dtype in (torch.bfloat16, torch.float32):
        out, *inputs = torch.randn(5, KERNEL_BYTES // dtype.itemsize, dtype=dtype, device=device)
        flat, *flats = (each.view(torch.uint8) for each in (out, *inputs))
        for count in (2, 4):
            arguments = flat, flats[:count], factors([1 / count] * count), dtype
            name = f"mix {count} inputs of {str(dtype).removeprefix('torch.')}"
            measure(name, count + 1, 0.85, lambda given=arguments: mix(*given))
    x = Scattered([each.clone() for each in out.chunk(128)], Mixer())
    measure("snapshot of 128 tensors", 2, None, lambda: x.flat_on(device))
    measure("mix into 128 tensors", 4, 0.85, lambda: x.add_flats(inputs[2:], [0.5, -0.5]))
    words = narrowed(inputs[1], torch.int16)
    for form in (Quantizer(1), Quantizer(4), Quantizer(8)):
        own, other = (form.encode(x, words)[0] for _ in range(2))
        message, name = len(own) / KERNEL_BYTES, f"link references, {form.bits} bit"
        measure(f"{name}: encode", 1.5 + message, 0.6, partial(form.encode, x, words))
        measure(
            f"{name}: apply", 3 + 2 * message, 0.6, partial(form.apply, x, words, own, other, 0.5)
        )
    rotation = Rotation(0)
    message = rotation.encode(x, 4)
    measure("gradients, 4 bit: encode", 1.13, 0.6, lambda: rotation.encode(x, 4))
    measure("gradients, 4 bit: decode", 1.13, 0.6, lambda: rotation.decode(message, x))
    state = torch.stack(inputs[2:])
    signs = sign.encode(x, state)
    measure("sign: encode", 2.04, 0.6, lambda: sign.encode(x, state))
    measure("sign: apply", 6.07, 0.6, lambda: sign.apply(x, state, signs, signs, [0.5], 0.2))
    return rows


def exchange(device, nbytes: int, repeats: int) -> dict:
    import torch
    import torch.distributed as dist

    import bluefog_lite as bf

    x = torch.randn(nbytes // 4, device=device)
    inbox, out, total = torch.empty_like(x), torch.empty_like(x), torch.zeros_like(x)
    after, before = ((bf.rank() + shift) % bf.size() for shift in (1, -1))

    def by_hand() -> torch.Tensor:
        calls = [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, inbox, before)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        return torch.lerp(x, inbox, 0.5, out=out)

    torch.testing.assert_close(bf.neighbor_allreduce(x), by_hand())
    assert bf.nccl_built() or IS_REHEARSAL
    contenders = {
        "`bf.neighbor_allreduce`": lambda: bf.neighbor_allreduce(x),
        "torch.distributed, by hand": by_hand,
        "`bf.allreduce_`": lambda: bf.allreduce_(total),
        "`dist.all_reduce`": lambda: dist.all_reduce(total),
    }
    return timed(contenders, repeats)


def worker(case: str, repeats: int) -> None:
    import contextlib

    import torch.distributed as dist

    import bluefog_lite as bf

    device = gpu_jobs.join()
    if case == "kernels":
        with contextlib.ExitStack() as stack:
            if IS_REHEARSAL:
                from tests.gpu.stand_in.world import World, on_host

                stack.enter_context(World())
                allreduce = bf.allreduce
                bf.allreduce = lambda x, **options: allreduce(on_host(x), **options)
            report(kernels(device, repeats))
    elif case == "training":
        import gpu_steps

        steps = gpu_steps.steppers(device, shares_a_gpu=gpu_jobs.count_gpus() == 1)
        report(timed(steps, repeats, seconds=0 if IS_REHEARSAL else 0.5))
    else:
        bf.set_topology("directed_ring")
        dist.init_process_group("gloo" if IS_REHEARSAL else "nccl")
        report({name: exchange(device, nbytes, repeats) for name, nbytes in SIZES.items()})
        dist.destroy_process_group()


def main(repeats: int) -> None:
    import torch

    def run(ranks: int, case: str):
        return run_job(gpu_jobs.bfrun(ranks), __file__, case, f"--repeats={repeats}")

    gpus = gpu_jobs.count_gpus()
    if IS_REHEARSAL:
        print("This is a rehearsal on the CPU, so its figures mean nothing.\n", flush=True)
    else:
        print(f"{gpus} × {torch.cuda.get_device_name()}; torch {torch.__version__}\n", flush=True)
    rows = [
        [name, duration(time), f"{share:.0%}", f"{aim:.0%}: {verdict(share >= aim)}" if aim else ""]
        for name, time, share, aim in run(1, "kernels")
    ]
    print_table(["256 MiB", "Time", "Of a copy's bandwidth", "Aim"], rows)
    times = run(max(gpus, 2), "training")
    added = {name: time / next(iter(times.values())) - 1 for name, time in times.items()}
    rows = [[n, duration(times[n]), f"{x:+.1%}", verdict(x < 0.03)] for n, x in added.items()]
    title = f"A step on {gpus} GPUs" if gpus > 1 else "A step, with a device copy as the transfer"
    print_table([title, "Time", "Added", "Aim: under 3%"], rows)
    sizes = run(max(gpus, 2), "exchange")
    rows = [[name, *(duration(each[name]) for each in sizes.values())] for name in sizes["4 KiB"]]
    print_table([f"{gpus} ranks" if gpus > 1 else "2 ranks on one GPU, by sockets", *sizes], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1 if IS_REHEARSAL else 7)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    worker(arguments.worker, arguments.repeats) if arguments.worker else main(arguments.repeats)
