"""Declares the C extensions. They are optional: without a compiler the install goes on.

BLUEFOG_REQUIRE_NATIVE=1 makes that an error, as it should be for a wheel that others will install.
"""

import os
from glob import glob

from setuptools import Extension, setup

MODULES = [
    "compute._kernel",
    "compute._quantize",
    "compute.rotation._rotate",
    "transport._ring",
    "engine.fast._fast_path",
]

setup(
    ext_modules=[
        Extension(
            f"bluefog_lite.{module}",
            sources=[f"bluefog_lite/{module.replace('.', '/')}.c"],
            depends=sorted(glob("bluefog_lite/**/*.h", recursive=True)),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            # No fused multiply-add, so that every instruction set gives the same bits. Without
            # -fno-trapping-math, the compiler would not vectorize loops that compare floats.
            extra_compile_args=[
                *("-O3", "-std=gnu11", "-pthread", "-ffp-contract=off", "-fno-trapping-math")
            ],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=os.environ.get("BLUEFOG_REQUIRE_NATIVE") != "1",
        )
        for module in MODULES
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
