"""Declares the C extensions. They are optional: without a compiler the install goes on."""

from setuptools import Extension, setup


def extension(name: str, *headers: str) -> Extension:
    return Extension(
        name,
        sources=[name.replace(".", "/") + ".c"],
        depends=list(headers),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        # No fused multiply-add, so that every instruction set gives the same bits.
        extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-pthread"],
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,
    )


setup(
    ext_modules=[
        extension(
            "bluefog_lite.compute._kernel",
            "bluefog_lite/compute/mix.h",
            "bluefog_lite/compute/mix_loop.h",
        ),
        extension("bluefog_lite.transport._ring"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
