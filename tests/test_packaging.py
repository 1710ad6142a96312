"""A wheel works outside the checkout, whether or not a compiler built it."""

import shutil
import sys

import pytest

from tests.support import jobs


def modules(package, pattern):
    return {str(path.relative_to(package)).partition(".")[0] for path in package.rglob(pattern)}


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_an_installed_copy_runs(tmp_path, compiler):
    source, target = tmp_path / "source", tmp_path / "installed"
    ignored = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "__pycache__")
    shutil.copytree(jobs.ROOT, source, ignore=ignored)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    jobs.succeed(build, cwd=tmp_path, CC=compiler)  # an sdist, and from that the wheel
    (wheel,) = tmp_path.glob("*-abi3-*.whl")
    jobs.succeed([sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, wheel])
    package = target / "bluefog_lite"
    extensions = modules(source / "bluefog_lite", "*.c")
    assert modules(package, "*.so") == (extensions if shutil.which(compiler) else set())
    assert modules(package, "*.pyi") == extensions
    assert modules(package, "*.py") == modules(source / "bluefog_lite", "*.py")
    assert (package / "compute" / "mix.cu").exists()
    assert (package / "py.typed").exists() and (target / "bluefog" / "py.typed").exists()
    assert any(target.glob("*.dist-info/licenses/LICENSE"))

    script = jobs.python(f"""
        import torch, bluefog_lite, bluefog.torch as bf
        from bluefog.common import topology_util
        assert all(m.__file__.startswith("{target}") for m in (bluefog_lite, bf, topology_util))
        bf.init()
        assert bf.neighbor_allreduce(torch.full([99_999], 2.0 * bf.rank())).eq(1).all()
    """)
    command = [target / "bin" / "bfrun", "-np", "2", *script]
    jobs.succeed(command, cwd=tmp_path, PYTHONPATH=str(target))
