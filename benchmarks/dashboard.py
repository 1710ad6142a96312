"""Disturbs a job, and times until its page names the culprit in a real browser.

It also measures what the figures cost a step. It needs root, iproute2, chromium and its driver.
"""

import argparse
import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import namespaces
from harness import print_machine, print_table, report, run_job, verdict

BFRUN = Path(sys.executable).with_name("bfrun")
PORT, PASS_SECONDS, PATIENCE = 8080, 0.1, 40
QUIET = "Nothing limits the job"
_BROWSER_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--window-size=1400,900"),
)


@contextlib.contextmanager
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*_BROWSER_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def seconds_until(driver, *words: str) -> float:
    """Wait until the page's sentence has all these words."""
    start = time.monotonic()
    while not all(map((text := driver.find_element("id", "verdict").text).__contains__, words)):
        if time.monotonic() > start + PATIENCE:
            raise TimeoutError(f"the page says {text!r}, and not {words}")
        time.sleep(0.1)
    return time.monotonic() - start


def train(folder: Path) -> None:
    """Fit a linear map until the file "stop" appears. The file "slow" names a slow rank."""
    import torch

    import bluefog_lite as bf

    bf.init()
    torch.manual_seed(0)
    model, truth = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256).requires_grad_(False)
    torch.manual_seed(1 + bf.rank())
    optimizer = bf.DistributedOptimizer(torch.optim.AdamW(model.parameters(), 2e-4), model)
    manager = bf.CheckpointManager(folder / "run", model, optimizer)
    (folder / f"pid{bf.rank()}").write_text(str(os.getpid()))
    while not bf.stop_requested():
        inputs = torch.randn(32, 256)
        optimizer.zero_grad()
        (loss := (model(inputs) - truth(inputs)).square().mean()).backward()
        time.sleep(PASS_SECONDS * (3 if (folder / f"slow{bf.rank()}").exists() else 1))
        optimizer.step(samples=len(inputs))
        bf.report(loss=loss)
        if optimizer.steps_taken % 100 == 20:
            manager.save(optimizer.steps_taken)
        if (folder / "stop").exists():
            bf.request_stop()


@contextlib.contextmanager
def running_job():
    """Yield 4 hosts that train, and their folder. The dashboard is on the first host."""
    with namespaces.cluster(4) as hosts, tempfile.TemporaryDirectory() as name:
        flags = ["--on-failure", "continue", "--max-restarts", "3", "--dashboard", str(PORT)]
        script = [sys.executable, __file__, "--worker", "train", f"--folder={name}"]
        with subprocess.Popen([*hosts.bfrun(BFRUN, [1] * 4, *flags), *script]) as job:
            try:
                while not Path(name, "pid3").exists() and job.poll() is None:
                    time.sleep(0.1)
                yield hosts, Path(name)
                Path(name, "stop").touch()
                if job.wait(60):
                    raise RuntimeError(f"the job has ended with the code {job.returncode}")
            finally:
                job.terminate()


def on_first_host(hosts, function, *arguments):
    with ThreadPoolExecutor(1, initializer=hosts.enter, initargs=[hosts.hosts[0]]) as inside:
        return inside.submit(function, *arguments).result()


def disturb(hosts, folder: Path, picture: Path | None = None) -> dict[str, float]:
    """Return the seconds until each culprit is named. The page must be quiet in between."""
    names, times = [f"rank {rank} on {host}" for rank, host in enumerate(hosts.hosts)], {}
    pid = int((folder / "pid2").read_text())
    with browser() as page:
        page.get(f"http://127.0.0.1:{PORT}")
        seconds_until(page, QUIET)
        time.sleep(5)

        (folder / "slow3").touch()
        times["A rank takes three times as long"] = seconds_until(page, f"limited by {names[3]}")
        (folder / "slow3").unlink()
        seconds_until(page, QUIET)

        with hosts.throttled(hosts.hosts[1], 5, towards=hosts.hosts[3]):
            link = f"link between {names[1]} and {names[3]}"
            times["One link falls to 5 Mbit/s, one way"] = seconds_until(page, link)
        seconds_until(page, QUIET)

        with hosts.throttled(hosts.hosts[2], 5):
            host = f"connection of {hosts.hosts[2]} (rank 2)"
            times["A host's uplink falls to 5 Mbit/s"] = seconds_until(page, host)
        seconds_until(page, QUIET)

        os.kill(pid, signal.SIGSTOP)
        times["A rank is frozen"] = seconds_until(page, names[2], "silent")
        os.kill(pid, signal.SIGCONT)
        seconds_until(page, QUIET)

        os.kill(pid, signal.SIGKILL)
        times["A rank is killed"] = seconds_until(page, f"lost {names[2]}")
        while int((folder / "pid2").read_text() or pid) == pid:
            time.sleep(0.1)
        times["It returns"] = seconds_until(page, names[2], "has returned")
        seconds_until(page, QUIET)

        if picture:
            (folder / "slow3").touch()
            time.sleep(12)
            page.save_screenshot(picture)
        if errors := page.get_log("browser"):
            raise RuntimeError(f"the page has logged {errors}")
    return times


def time_the_figures(repeats: int = 2000) -> None:
    """Time all that a watched rank does for them. That is too little to show in whole steps."""
    import torch

    import bluefog_lite as bf
    from bluefog_lite.runtime.state import current

    bf.init()
    model = torch.nn.Linear(256, 256)
    optimizer = bf.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model)
    steps, loss = [], torch.tensor(0.0)
    for _ in range(repeats):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(torch.randn(32, 256)).square().mean().backward()
        optimizer.step()
        steps.append(time.perf_counter() - start)
    runtime = current()
    runtime.publisher._watched_until = float("inf")

    def seconds_of(*functions) -> float:
        start = time.thread_time()
        for function in functions * 200:
            function()
        return (time.thread_time() - start) / 200

    runtime.publisher.close()
    runtime.publisher._is_closed = False
    twice = optimizer._describe_training, runtime.meter._mark
    each_second = seconds_of(*twice, *twice, runtime.publisher._post_if_watched)
    each_step = seconds_of(optimizer._count_step, lambda: bf.report(loss=loss))
    report({"step": statistics.median(steps), "each step": each_step, "each second": each_second})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="where to save a picture of the page")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker == "train":
        train(given.folder)
    elif given.worker:
        time_the_figures()
    else:
        print_machine()
        with running_job() as (hosts, folder):
            times = on_first_host(hosts, disturb, hosts, folder, given.picture)
        print_table(["", "The page names it after"], [[k, f"{v:.1f} s"] for k, v in times.items()])
        launch = [BFRUN, "-np", "2", "--on-failure", "continue", "--max-ranks", "2"]
        cost = run_job([*launch, "--listen", "127.0.0.1:0"], __file__, "cost")
        share = cost["each step"] / cost["step"] + cost["each second"]
        head = ["A tiny model's step", "The figures, in each step", "In each second", "In all"]
        seconds = (cost[name] for name in ("step", "each step", "each second"))
        print_table(head, [[*(f"{1e6 * each:.0f} µs" for each in seconds), f"{share:.2%}"]])
        longest = max(times.values())
        targets = [
            ["naming the culprit", "10 s", f"{longest:.1f} s", verdict(longest <= 10)],
            ["the cost", "1% of a step", f"{share:.2%}", verdict(share < 0.01)],
        ]
        print_table(["Case", "Target", "Measured", ""], targets)
