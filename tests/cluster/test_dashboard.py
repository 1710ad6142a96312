"""The dashboard in a real browser, and under a real Prometheus."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from urllib.parse import quote
from urllib.request import urlopen

import pytest

from bluefog_lite.cli.launch.dashboard import address_of, listen_for_browsers
from bluefog_lite.monitor.dashboard import serve
from bluefog_lite.monitor.report import Event
from bluefog_lite.monitor.status import Job
from tests.support import jobs
from tests.support.reports import hypercube

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(400)]

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def scenario(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(jobs.ROOT / "benchmarks"), *sys.path])
    import dashboard

    return dashboard


def test_the_page_names_each_culprit(scenario):
    with scenario.running_job() as (hosts, folder):
        assert len(scenario.on_first_host(hosts, scenario.disturb, hosts, folder)) == 6


def test_prometheus_scrapes_a_job(scenario, tmp_path):
    target = {"job_name": "gossip", "static_configs": [{"targets": [f"127.0.0.1:{scenario.PORT}"]}]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [target]}
    (tmp_path / "settings.yml").write_text(json.dumps(settings))
    flags = [f"--config.file={tmp_path}/settings.yml", f"--storage.tsdb.path={tmp_path}/data"]

    def ask(query):
        for _ in range(120):
            time.sleep(0.5)
            url = f"http://127.0.0.1:9090/api/v1/query?query={quote(query)}"
            with contextlib.suppress(OSError), urlopen(url) as answer:
                if found := json.load(answer)["data"]["result"]:
                    return found
        raise AssertionError(f"Prometheus has nothing for {query}")

    def check():
        ask('bluefog_limit_info{kind="rank", ranks="2"}')
        ask('bluefog_step_compute_seconds{rank="2"} > 0.25')
        ask('bluefog_step_compute_seconds{rank="0"} < 0.25')
        ask('rate(bluefog_link_sent_bytes_total{rank="0", peer="1"}[5s]) > 100000')
        assert len(ask('bluefog_reported_value{name="loss"}')) == 4
        with urlopen(f"http://127.0.0.1:{scenario.PORT}/metrics") as answer:
            subprocess.run(["promtool", "check", "metrics"], input=answer.read(), check=True)

    with scenario.running_job() as (hosts, folder):
        (folder / "slow2").touch()
        server = jobs.start(hosts.on(hosts.hosts[0], ["prometheus", *flags]))
        try:
            scenario.on_first_host(hosts, check)
        finally:
            server.kill()
            jobs.finish(server)


def test_256_ranks_whose_names_are_markup(scenario, tmp_path):
    from benchmarks import namespaces

    waits = {(rank, rank ^ 1): (0.6,) for rank in range(256) if rank != 77}
    events = [Event(1.0, "repair", 3, MARKUP)]
    reports = hypercube(256, waits, scalars={MARKUP: 1.0, "constructor": 2.0}, events=events)
    reports[77].host, job, is_done = MARKUP, Job(), threading.Event()

    def updates():
        while not is_done.wait(0.3):
            job.update(reports, now := time.time())
            yield job, job.status(now)

    def look():
        listener = listen_for_browsers(0)
        threading.Thread(target=serve, args=[listener, updates()]).start()
        with scenario.browser() as page:
            page.get(address_of(listener))
            scenario.seconds_until(page, f"rank 77 on {MARKUP}")
            page.save_screenshot(tmp_path / "page.png")

            def texts(selector):
                script = (
                    "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
                )
                return page.execute_script(script, selector)

            assert texts("#ranks tr:nth-child(2) td")[:2] == ["77", MARKUP]
            assert len(texts("#ranks tr")) == 257 and len(texts("#map circle")) == 256
            assert MARKUP in texts("#ranks th") and MARKUP in texts("#events td")
            assert len([each for each in texts("#map text") if each]) == 1
            assert not texts("img") and not page.get_log("browser")
            page.execute_script("document.querySelector('#ranks th').onpointerdown()")
            assert texts("#ranks tr:nth-child(2) td")[0] == "255"

    with namespaces.cluster(1) as hosts:
        try:
            scenario.on_first_host(hosts, look)
        finally:
            is_done.set()
