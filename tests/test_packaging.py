"""A wheel works outside the checkout, whether or not a compiler built it."""

import shutil
import sys

import pytest

from tests.support import jobs


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_an_installed_copy_runs(tmp_path, compiler):
    source, target = tmp_path / "source", tmp_path / "installed"
    ignored = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "__pycache__")
    shutil.copytree(jobs.ROOT, source, ignore=ignored)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    jobs.succeed(build, cwd=tmp_path, CC=compiler)  # an sdist, and from that the wheel
    (wheel,) = tmp_path.glob("*-abi3-*.whl")
    jobs.succeed([sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, wheel])
    native = 3 if shutil.which(compiler) else 0
    assert len(list(target.glob("bluefog_lite/*/*.so"))) == native

    assert (target / "bluefog_lite" / "compute" / "mix.cu").exists()

    script = jobs.python(f"""
        import torch, bluefog_lite, bluefog.torch as bf
        from bluefog.common import topology_util
        assert all(m.__file__.startswith("{target}") for m in (bluefog_lite, bf, topology_util))
        bf.init()
        assert bf.neighbor_allreduce(torch.full([99_999], 2.0 * bf.rank())).eq(1).all()
    """)
    command = [target / "bin" / "bfrun", "-np", "2", *script]
    jobs.succeed(command, cwd=tmp_path, PYTHONPATH=str(target))
