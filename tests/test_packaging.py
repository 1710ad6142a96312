"""A wheel works outside the checkout, whether or not a compiler built it."""

import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support import jobs
from tests.support.parts import under_stress


def modules(package, pattern):
    return {str(path.relative_to(package)).partition(".")[0] for path in package.rglob(pattern)}


def build(kind, source, folder, **variables):
    flags = [kind, "--no-isolation", "--skip-dependency-check", "--outdir", folder]
    jobs.succeed([sys.executable, "-m", "build", *flags, source], cwd=folder, **variables)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Build an sdist from a clean copy of the checkout, with no compiler."""
    folder = tmp_path_factory.mktemp("sdist")
    ignored = shutil.ignore_patterns(".*", "*.so", "build", "*.egg-info", "__pycache__")
    shutil.copytree(jobs.ROOT, folder / "source", ignore=ignored)
    build("--sdist", folder / "source", folder, CC="no-such-compiler")
    (archive,) = folder.glob("*.tar.gz")
    return archive


@pytest.mark.parametrize("compiler", ["cc", *under_stress("no-such-compiler")])
def test_an_installed_copy_runs(sdist, tmp_path, compiler):
    source, target = jobs.ROOT, tmp_path / "installed"
    subprocess.run(["tar", "-xf", sdist], cwd=tmp_path, check=True, timeout=60)
    (unpacked,) = tmp_path.iterdir()
    build("--wheel", unpacked, tmp_path, CC=compiler)
    (wheel,) = tmp_path.glob("*-abi3-*.whl")
    jobs.succeed([sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, wheel])
    package = target / "bluefog_lite"
    extensions = modules(source / "bluefog_lite", "*.c")
    assert modules(package, "*.so") == (extensions if shutil.which(compiler) else set())
    assert modules(package, "*.pyi") == extensions
    assert modules(package, "*.py") == modules(source / "bluefog_lite", "*.py")
    assert (package / "compute" / "gpu" / "mix.cu").exists()
    assert (package / "py.typed").exists() and (target / "bluefog" / "py.typed").exists()
    assert any(target.glob("*.dist-info/licenses/LICENSE"))

    program = textwrap.dedent(f"""
        sys.path.insert(0, "{target}")
        import torch, bluefog_lite, bluefog.torch as bf
        from bluefog.common import topology_util
        assert all(m.__file__.startswith("{target}") for m in (bluefog_lite, bf, topology_util))
        bf.init()
        assert bf.neighbor_allreduce(torch.full([99_999], 2.0 * bf.rank())).eq(1).all()
    """)
    command = [
        target / "bin" / "bfrun",
        "-np",
        "2",
        *jobs.warm_python(jobs.IMPORT_AFRESH + program),
    ]
    jobs.succeed(command, cwd=tmp_path, PYTHONPATH=str(target))
