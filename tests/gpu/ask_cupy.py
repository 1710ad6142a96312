"""With the real CuPy on the path: compares the stand-in with it, and compiles the kernel by it."""

import inspect
import json
import re
import types

import cupy
import cupy.cuda.nccl

from bluefog_lite.compute.gpu.kernels import TYPE_PAIRS, compile_kernel, kernel_name
from tests.gpu.stand_in import world

NOT_CUPYS = {"Launches", "world", "here"}
NAMES = [kernel_name(kind, *pair) for kind in ("mix", "gather") for pair in TYPE_PAIRS]
NAMES += [kernel_name(kind, a, b) for kind in ("scan", "clear") for a, b in TYPE_PAIRS if a == b]
compared, unlike = [], []


def parameters(function):
    """A compiled function has its signature in the first line of its docstring."""
    line = re.search(r"\((.*)\)", function.__doc__.partition("\n")[0])[1]
    words = [part.partition("=")[0].split()[-1] for part in line.split(",") if part.strip()]
    return [word for word in words if word not in ("self", "cls", "*")]


def compare(path, ours, real):
    compared.append(path)
    if isinstance(ours, int):
        is_alike = ours == real
    elif real is None or not callable(ours):
        is_alike = real is not None
    elif real.__doc__ and "(" in real.__doc__.partition("\n")[0]:
        signature = inspect.signature(ours).parameters
        names = [n for n, p in signature.items() if n != "self" and p.kind != p.KEYWORD_ONLY]
        is_alike = names == parameters(real)[: len(names)]
        is_alike &= signature.keys() - {"self"} <= set(parameters(real))
    else:
        is_alike = not inspect.isfunction(ours) or set(inspect.signature(ours).parameters) <= {
            "self"
        }
    if not is_alike:
        unlike.append(path)
    if inspect.isclass(ours) or isinstance(ours, types.ModuleType | types.SimpleNamespace):
        for name, value in vars(ours).items():
            is_import = inspect.ismodule(value) and value is not world.nccl
            if not name.startswith("_") and name not in NOT_CUPYS and not is_import:
                compare(
                    f"{path}.{name}".lstrip("."), getattr(ours, name), getattr(real, name, None)
                )


def compiled():
    cubin, ptx = compile_kernel("sm_90"), compile_kernel("compute_80", "getPTX").decode()
    quantize = compile_kernel("compute_80", "getPTX", "quantize.cu").decode()
    rotate = compile_kernel("compute_80", "getPTX", "rotate.cu").decode()
    quantize += rotate.replace("fma.", "")  # It asks for those where the product is exact.
    quantize += compile_kernel("compute_80", "getPTX", "drift.cu").decode()
    return {
        "quantizers": re.findall(r"\.entry (\w+)", quantize),
        "quantizers_spill_or_fuse": bool(re.search(r"\.local|fma\.|\.ftz|\.approx", quantize)),
        "is_cubin": cubin.startswith(b"\x7fELF"),
        "names": [name for name in NAMES if name.encode() in cubin],
        "has_vector_loads": all(
            re.search(r"(ld|st)(\.global)?\.(v4\.[fbu]32|v2\.[fbu]64)", entry)
            for entry in ptx.split(".entry")[1:]
            if not entry.startswith(" replace")  # It does its work only after an abort.
        ),
        "uses_local_memory": ".local" in ptx,
    }


compare("", world.cupy, cupy)
kernels = compiled()
stream = cupy.cuda.Stream.from_external(
    types.SimpleNamespace(__cuda_stream__=lambda: (0, 1234))
).ptr
print(json.dumps({"compared": compared, "unlike": unlike, "kernels": kernels, "stream": stream}))
