"""What the ranks of the stress tests do: `python -m tests.stress.work NAME [SEED]`.

Each rank can draw every other's input, and works out the truth by plain torch.
"""

import contextlib
import faulthandler
import os
import random
import resource
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch

import bluefog_lite as bf
from tests.support import jobs
from tests.support.data import close, mine, of_all, of_rank

# Elements of float64, on both sides of each change of path.
LENGTHS = (0, 1, 37, 8191, 8192, 8193, 300_001)


def command(name, seed=0):
    return [sys.executable, "-m", "tests.stress.work", name, seed]


def check(job, ranks):
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count("all is right") == ranks, job.stdout + job.stderr
    assert "Traceback" not in job.stderr, job.stderr


def run(ranks, name, *flags, before=(), timeout=400, **variables):
    job = jobs.run([*before, *jobs.bfrun(ranks, *flags), *command(name)], timeout, **variables)
    check(job, ranks)
    return job


def sources():
    """Of the default graph, in which a rank hears from those 1, 2, 4, ... before it."""
    size = bf.size()
    return sorted((bf.rank() - 2**k) % size for k in range((size - 1).bit_length()))


def average(length, seed):
    terms = [of_rank(rank, length, seed=seed) for rank in [bf.rank(), *sources()]]
    return torch.stack(terms).mean(0)


def everything(seed):
    for length in LENGTHS:
        x, whole = mine(length, seed=seed), of_all(length, seed=seed)
        for _ in range(3):  # the later calls take the native path
            close(bf.neighbor_allreduce(x), average(length, seed))
        close(bf.neighbor_allreduce_(x.clone()), average(length, seed))
        close(bf.neighbor_allgather(x), whole[sources()].flatten())
        close(bf.allreduce(x), whole.mean(0))
        close(bf.broadcast(x, bf.size() - 1), whole[-1])
        close(bf.allgather(x), whole.flatten())
    many_at_once(seed, 200)
    windows(seed)
    training(seed)


def many_at_once(seed, calls=3000):
    """Enough to wrap the rings and to use up the credit. Each rank waits in an order of its own."""
    plan = random.Random(seed)
    calls = [(plan.choice(LENGTHS[1:-1]), seed + plan.randrange(3)) for _ in range(calls)]
    truth = {call: average(*call) for call in set(calls)}
    handles = [
        (call, bf.neighbor_allreduce_nonblocking(mine(call[0], seed=call[1]))) for call in calls
    ]
    if bf.rank() % 2:
        random.Random(bf.rank()).shuffle(handles)
    for call, handle in handles:
        close(bf.wait(handle), truth[call])


def windows(seed):
    for length in (37, 300_001):
        bf.win_create(x := mine(length, seed=seed), "w", zero_init=True)
        bf.win_put(x, "w")
        bf.barrier()
        close(bf.win_update("w"), average(length, seed))
        bf.barrier()
        bf.win_free("w")


def training(seed):
    """The loss is linear, so adapt-with-combine is x ← Wx − rate · g with a constant g."""
    size, length = bf.size(), 20_001
    model = torch.nn.Linear(length, 1, bias=False, dtype=torch.float64)
    optimizer = bf.DistributedAdaptWithCombineOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1), model
    )
    truth, gradients = of_all(length, seed=seed), of_all(length, seed=seed + 1)
    model.weight.data.copy_(truth[bf.rank()])
    shifts = [0, *(2**k for k in range((size - 1).bit_length()))]
    for _ in range(4):
        optimizer.zero_grad()
        model(gradients[bf.rank()]).backward()
        optimizer.step()
        truth = sum(truth.roll(shift, 0) for shift in shifts) / len(shifts) - 0.1 * gradients
    close(model.weight.data[0], truth[bf.rank()])


def keeping_results(seed):
    """Holds 200 MB of results, and more of them than a process may have descriptors."""
    kept = [bf.neighbor_allreduce(mine(25_000, seed=seed + i % 3)) for i in range(1000)]
    for i, result in enumerate(kept):
        close(result, average(25_000, seed + i % 3))
    everything(seed)


def threads(seed):
    """Each thread has its own name, and one has none. Another waits for what they start."""

    def work(index):
        name, plan, pauses = f"t{index}" if index else None, random.Random(index), random.Random()
        truth = {length: average(length, seed + index) for length in LENGTHS}
        for _ in range(60):
            length, way = plan.choice(LENGTHS), plan.randrange(5)
            x = mine(length, seed=seed + index)
            time.sleep(pauses.choice([0, 0, 0, 1e-3]))
            if way == 0:
                close(bf.allreduce(x, name=name), of_all(length, seed=seed + index).mean(0))
                continue
            if way == 1:
                close(bf.neighbor_allreduce(x, name=name), truth[length])
                continue
            burst = range(1 if length == LENGTHS[-1] else 20)
            handles = [bf.neighbor_allreduce_nonblocking(x * 2**i, name=name) for i in burst]
            while way == 2 and not bf.poll(handles[-1]):
                time.sleep(0)
            for i, result in enumerate((helpers.map if way == 3 else map)(bf.wait, handles)):
                close(result / 2**i, truth[length])

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as helpers, ThreadPoolExecutor(5) as workers:
        list(workers.map(work, range(5)))


def threads_without_names(seed):
    """Which calls meet is left to chance. But a rank's are all alike, so the result is not."""
    x, truth = mine(37, seed=seed), average(37, seed)

    def work(index):
        for _ in range(30):
            handles = [bf.neighbor_allreduce_nonblocking(x) for _ in range(20)]
            results = [bf.neighbor_allreduce(x), *map(bf.wait, handles[:: 1 if index % 2 else -1])]
            close(torch.stack(results), truth.expand(21, -1))

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as workers:
        list(workers.map(work, range(4)))


def natively(seed):
    """Also shows that each of the shortcut's functions has been reached."""
    from bluefog_lite.engine.fast import _fast_path

    used = set()

    def noting(name, function):
        return lambda *arguments: used.add(name) or function(*arguments)

    for name in (names := {"send_inline", "receive_inline", "average_shared"}):
        setattr(_fast_path, name, noting(name, getattr(_fast_path, name)))
    everything(seed)
    many_at_once(seed)
    threads_without_names(seed)
    assert used == names


def losing(seed):
    """On 3 ranks that go on after a failure."""
    close(bf.neighbor_allreduce(mine(37, seed=seed)), average(37, seed))
    bf.barrier()
    if bf.rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    for length in LENGTHS:
        close(bf.allreduce(mine(length, seed=seed)), of_all(length, seed=seed)[:2].mean(0))


def leaking(spare):
    """Rank 1 has only so many descriptors left, and then needs peers that it has not met."""
    close(of_all(9).mean(0), of_all(9).mean(0))  # torch opens files at its first reduction
    if bf.rank() == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(1))
        for fd in taken[:spare]:
            os.close(fd)
    weight, others = 1 / bf.size(), set(range(bf.size())) - {bf.rank()}
    weights = {"self_weight": weight, "src_weights": dict.fromkeys(others, weight)}
    for length in LENGTHS:
        result = bf.neighbor_allreduce(mine(length), dst_weights=sorted(others), **weights)
        close(result, of_all(length).mean(0))


def interrupted(seed):
    """Ctrl-C at any moment, then the input is overwritten. Each rank is right, or raises."""
    draw, is_armed = random.Random(seed), False

    def interrupt(_, frame):
        if is_armed and any(f.f_code.co_name == "wait" for f, _ in traceback.walk_stack(frame)):
            raise KeyboardInterrupt
        if is_armed:
            signal.setitimer(signal.ITIMER_REAL, 50e-6)

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    bf.init()  # guards that handler
    calls = {
        bf.neighbor_allreduce: lambda whole: whole[[bf.rank(), *sources()]].mean(0),
        bf.neighbor_allreduce_: lambda whole: whole[[bf.rank(), *sources()]].mean(0),
        bf.neighbor_allgather: lambda whole: whole[sources()].flatten(),
        bf.allreduce_: lambda whole: whole.mean(0),
        bf.allgather: torch.flatten,
    }
    for count in range(150):
        (call, truth), length = draw.choice(list(calls.items())), draw.choice(LENGTHS[-2:])
        victim, delay = draw.randrange(bf.size()), 10 ** draw.uniform(-4.5, -2)
        x, expected = mine(length), truth(of_all(length))
        bf.barrier()
        try:
            is_armed = bf.rank() == victim
            signal.setitimer(signal.ITIMER_REAL, delay) if is_armed else time.sleep(count % 2 / 200)
            result = call(x, name=str(count))
        except (KeyboardInterrupt, bf.MismatchError):
            result, expected = x, mine(length)
        is_armed, result = False, result.clone()
        x.fill_(999)
        bf.barrier()
        close(result, expected)
        assert x.eq(999).all()


def three_gigabytes(seed):
    """On 2 ranks, in 6 GB each. The values have a prime period, so a misplaced piece shows."""
    period, rank = torch.arange(1_000_003.0), bf.rank()

    def check_against(offset):
        assert x.nbytes > 3e9
        assert all(row.equal(period + offset) for row in x.view(750, -1))

    x = (period + 2 * rank).repeat(750)
    bf.neighbor_allreduce_(x)
    check_against(1)
    # This moves it into the pool, from where it is lent without a third copy.
    x = bf.neighbor_allreduce(x, self_weight=1.0, src_weights={}, dst_weights=[])
    for offset in (2, 3):
        x = bf.neighbor_allreduce(x.add_(2 * rank))
        check_against(offset)
    bf.allreduce_(x.add_(2 * rank))
    check_against(4)
    bf.broadcast_(x.add_(rank), 1)
    check_against(5)


if __name__ == "__main__":
    faulthandler.enable()
    torch.set_num_threads(1)
    bf.init(timeout=120)
    globals()[sys.argv[1]](int(sys.argv[2]))
    bf.shutdown()
    os.write(1, b"all is right\n")
