"""The choice of a device, on made-up sysfs trees."""

import os
from unittest import mock

import pytest

import bluefog_lite as bf
from bluefog_lite.cli.tools import doctor
from bluefog_lite.runtime.discovery import hardware
from bluefog_lite.runtime.discovery.hardware import choose_devices

ADDRESSES = {"lo": "127.0.0.1", "eth0": "198.51.100.1", "ib0": "203.0.113.1"}


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    def write(path, text=""):
        (tmp_path / "class" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "class" / path).write_text(text + "\n")

    def add_port(device, state, link_layer="InfiniBand", interface=None, number=1):
        write(f"infiniband/{device}/ports/{number}/state", state)
        write(f"infiniband/{device}/ports/{number}/link_layer", link_layer)
        if interface:
            write(f"infiniband/{device}/device/net/{interface}/dev_port")

    for name, state in {"lo": "unknown", "eth0": "up", "eth1": "down", "ib0": "up"}.items():
        write(f"net/{name}/operstate", state)
    write("net/bonding_masters")
    monkeypatch.setattr(hardware, "SYSFS", tmp_path)
    monkeypatch.setattr(hardware, "address_of", ADDRESSES.get)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    return add_port


def test_without_rdma(sysfs):
    assert choose_devices(None, "auto", "mpi").variables == {}
    wiring = choose_devices("eth7, eth1,eth0,ib0", "auto", "mpi")
    assert wiring.port is None and wiring.variables["UCX_NET_DEVICES"] == "eth0"
    assert wiring.address(False, None) == ADDRESSES["eth0"]
    assert wiring.address(True, None) == "127.0.0.1"
    with pytest.raises(bf.BluefogError, match=r"eth7 does not exist, eth1 is down.*eth0, ib0, lo"):
        choose_devices("eth7,eth1", "auto", "mpi")
    with pytest.raises(bf.BluefogError, match="no InfiniBand or RoCE device"):
        choose_devices(None, "ibverbs", "mpi")


def test_ports_that_are_not_active(sysfs):
    sysfs("mlx5_0", "1: DOWN")
    sysfs("mlx5_1", "2: INIT")
    assert choose_devices(None, "auto", "mpi").port is None
    assert choose_devices("mlx5_0,eth0", "auto", "mpi").interface == "eth0"
    with pytest.raises(bf.BluefogError, match="mlx5_0:1 is DOWN, mlx5_1:1 is INIT"):
        choose_devices(None, "ibverbs", "mpi")
    assert "opensm" in doctor._check_rdma().fix


def test_an_active_port(sysfs):
    sysfs("mlx5_0", "1: DOWN", interface="ib0")
    sysfs("mlx5_0", "4: ACTIVE", number=2)
    sysfs("rocep1", "4: ACTIVE", "Ethernet", interface="eth0")
    assert "InfiniBand on mlx5_0:2" in choose_devices(None, "auto", "mpi").why
    variables = choose_devices("mlx5_0", "ibverbs", "mpi").variables
    assert (variables["UCX_NET_DEVICES"], variables["NCCL_IB_HCA"]) == ("mlx5_0:2", "=mlx5_0:2")
    assert "RoCE on rocep1:1" in choose_devices("eth0", "auto", "mpi").why
    assert choose_devices("lo", "auto", "mpi").port is None
    over_ip = choose_devices("mlx5_0", "tcp", "mpi")
    assert over_ip.port is None and over_ip.variables["UCX_NET_DEVICES"] == "ib0"
    assert over_ip.variables["UCX_TLS"] == "tcp,self"


def test_several_adapters_are_all_used_unless_the_user_chooses(sysfs):
    sysfs("mlx5_0", "4: ACTIVE")
    sysfs("mlx5_1", "1: DOWN")
    sysfs("mlx5_2", "4: ACTIVE", interface="ib0")
    sysfs("mlx5_2", "4: ACTIVE", number=2)
    for wanted, names in [
        (None, "mlx5_0:1,mlx5_2:1,mlx5_2:2"),
        ("mlx5_2", "mlx5_2:1,mlx5_2:2"),
        ("ib0", "mlx5_2:1,mlx5_2:2"),
        ("mlx5_2:2", "mlx5_2:2"),
    ]:
        wiring = choose_devices(wanted, "ibverbs", "mpi")
        assert wiring.variables["UCX_NET_DEVICES"] == names
        assert wiring.variables["NCCL_IB_HCA"] == f"={names}"
        assert all(name in wiring.why for name in names.split(","))
    assert choose_devices(None, "auto", "gloo").interface == "ib0"  # the first adapter has none


def test_gloo_uses_rdma_only_if_it_was_built_with_it(sysfs, monkeypatch):
    sysfs("mlx5_0", "4: ACTIVE", interface="ib0")
    wiring = choose_devices(None, "auto", "gloo")  # on the real torch, whose wheels lack it
    assert wiring.port is None and wiring.address(False, None) == ADDRESSES["ib0"]
    with pytest.raises(bf.BluefogError, match=r'no ibverbs in gloo\. Use backend="mpi"'):
        choose_devices(None, "ibverbs", "gloo")
    monkeypatch.setattr(hardware, "gloo_has_ibverbs", lambda: True)
    assert choose_devices(None, "auto", "gloo").variables["TORCH_GLOO_IBV_NAME"] == "mlx5_0"


def test_the_users_own_variables_win(sysfs):
    wiring = choose_devices("eth0", "tcp", "gloo")
    with mock.patch.dict(os.environ, UCX_TLS="rc", GLOO_SOCKET_IFNAME="ib0"):
        wiring.export()
        assert (os.environ["UCX_TLS"], os.environ["NCCL_SOCKET_IFNAME"]) == ("rc", "eth0")
        assert wiring.address(False, None) == ADDRESSES["ib0"]
