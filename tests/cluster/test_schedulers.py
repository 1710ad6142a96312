"""The examples for Ray and Kubernetes, on hosts that are network namespaces."""

import contextlib
import json
import re
import signal
import sys
import time

import psutil
import pytest

from benchmarks import namespaces
from tests.support import jobs

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

MANIFEST = jobs.ROOT / "examples" / "train_on_kubernetes.yaml"
SECRET, SERVICE_ADDRESS = "the value of the secret named gossip", "10.96.0.7"


def test_ray_trains_and_resumes(tmp_path):
    example = [sys.executable, jobs.ROOT / "examples" / "train_on_ray.py", "--storage", tmp_path]
    with namespaces.cluster(1) as hosts:
        first, second = (
            jobs.succeed(
                hosts.on(hosts.hosts[0], [*example, "--steps", steps]),
                timeout=250,
                RAY_USAGE_STATS_ENABLED="0",
            )
            for steps in (200, 300)
        )
    assert "After 200 steps" in first and "After 300 steps" in second
    assert float(second.rpartition("loss is ")[2].split()[0].rstrip(".")) < 0.02
    checkpoints = list(tmp_path.glob("gossip/checkpoint_*/"))
    assert [len(list(each.glob("*/rank*.pt"))) for each in checkpoints] == [2, 2, 2]


def objects_of_the_manifest():
    import yaml

    return {each["kind"]: each for each in yaml.safe_load_all(MANIFEST.read_text())}


def test_the_manifest_fits_the_schema():
    import kubernetes_validate

    objects = objects_of_the_manifest()
    for each in objects.values():
        kubernetes_validate.validate(each, "1.37", strict=True)
    objects["Job"]["spec"]["completionsMode"] = "Indexed"
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(objects["Job"], "1.37", strict=True)


class Kubelet(contextlib.ExitStack):
    """Starts the manifest's containers. Each pod is a new host, and has only its own variables."""

    def __init__(self, hosts, folder):
        super().__init__()
        self.hosts, self.folder, self.objects = hosts, folder, objects_of_the_manifest()
        self.store_host, *self.free = hosts.hosts
        name = self.objects["Service"]["metadata"]["name"]
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{SERVICE_ADDRESS} {name}\n")
        (folder / "checkpoints").mkdir()
        for host in hosts.hosts:  # This is what kube-proxy does for a service.
            hosts.ip(host, f"route add {SERVICE_ADDRESS} dev {namespaces.INTERFACE}")
            rule = f"ip daddr {SERVICE_ADDRESS} dnat to {self.store_host}"
            chain = f"chain a {{ type nat hook output priority -100; {rule}; }}"
            hosts.add_rules(host, f"table ip service {{ {chain}; }}")

    def start(self, kind, index=None, command=None):
        (container,) = self.objects[kind]["spec"]["template"]["spec"]["containers"]
        variables = [f"PATH={jobs.BIN}:/usr/bin:/bin"]
        for each in container["env"]:
            source = json.dumps(each.get("valueFrom"))
            given = index if "job-completion-index" in source else SECRET
            variables.append(f"{each['name']}={each.get('value', given)}")
        volume = str(self.folder / "checkpoints")
        words = command or [each.replace("/checkpoints", volume) for each in container["command"]]
        # Killing the first process of a PID namespace ends all others, as in a container.
        mount = f'mount --bind {self.folder}/hosts /etc/hosts; exec env -i "$@"'
        isolated = ["unshare", "-mpf", "--mount-proc", "--kill-child", "sh", "-c", mount, "-"]
        host = self.store_host if index is None else self.free.pop()
        pod = jobs.start(self.hosts.on(host, [*isolated, *variables, *words]))
        self.callback(delete, pod)
        return pod

    def wait_until(self, condition):
        """Ask for the status with the command in the manifest's header, and return its step."""
        command = re.search(r"-- (bluefog status .*)", MANIFEST.read_text())[1].split()
        for _ in range(30):
            output = jobs.finish(self.start("Deployment", command=[*command, "--json"])).stdout
            ranks = json.loads(output)["ranks"] if output else []
            if condition([each["rank"] for each in ranks if each["state"] == "training"]):
                return max(each["step"] or 0 for each in ranks)
        raise AssertionError(output)


def delete(pod):
    with contextlib.suppress(psutil.NoSuchProcess):
        pod.kill()
    return jobs.finish(pod)


def test_the_manifests_pods_return_and_resume(tmp_path):
    with namespaces.cluster(10) as hosts, Kubelet(hosts, tmp_path) as kubelet:
        pods = [kubelet.start("Job", index) for index in range(4)]
        time.sleep(5)  # The store's pod may well be the last.
        store = kubelet.start("Deployment")
        kubelet.wait_until(lambda ranks: ranks == [0, 1, 2, 3])

        delete(pods[0])
        pods[0] = kubelet.start("Job", 0)
        kubelet.wait_until(lambda ranks: ranks == [0, 1, 2, 3])
        delete(store)
        kubelet.start("Deployment")
        before = kubelet.wait_until(lambda ranks: ranks == [0, 1, 2, 3])

        pods[2].children()[0].send_signal(signal.SIGTERM)
        ended = [jobs.finish(each) for each in pods]
        assert [each.returncode for each in ended] == [75] * 4, ended
        saved = int(re.search(r"Saved step (\d+)", ended[0].stdout)[1])
        assert saved >= before and "Starting" not in ended[0].stdout

        pods = [kubelet.start("Job", index) for index in range(4)]
        assert kubelet.wait_until(lambda ranks: ranks == [0, 1, 2, 3]) > saved
        assert f"Starting at step {saved}." in delete(pods[0]).stdout
