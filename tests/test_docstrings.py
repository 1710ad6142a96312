"""Every public function and class documents its arguments, and has an example that runs.

A docstring that says it is a "variant of `name`" relies on that name's, and adds only what differs.
"""

import doctest
import enum
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch

import bluefog_lite as bf

SHARED_ARGUMENTS = {"name", "group"}  # The top of docs/reference.rst describes them for `api/`.
BLUEFOGS_VALUES = Path(__file__).with_name("bluefog_reference.json").read_text()


def public_names():
    found = {}
    for prefix, module in (("topology.", bf.topology), ("", bf)):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                found.setdefault(value, prefix + name)
    return [pytest.param(value, id=name) for value, name in found.items()]


def section(docstring, title):
    match = re.search(rf"^{title}:\n((?:(?:    .*)?\n)*)", docstring + "\n", re.MULTILINE)
    return match[1] if match else ""


def arguments_of(value):
    """Users do not construct exceptions or enums, nor what the library hands to them."""
    is_special = inspect.isclass(value) and issubclass(value, BaseException | enum.Enum)
    if is_special or value in (bf.Handle, bf.Group, bf.Step):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]


def docstring_of(value):
    return inspect.cleandoc(value.__doc__ or "")


def described_arguments(value):
    return set(re.findall(r"^    \**(\w+):", section(docstring_of(value), "Args"), re.MULTILINE))


def base_of(value):
    """The public function or class that `value` is a variant of, or None."""
    match = re.search(r"variant\s+of\s+`(\w+)`", docstring_of(value))
    return match and getattr(bf if match[1] in bf.__all__ else bf.topology, match[1])


@functools.cache
def source_of_the_tests():
    files = Path(__file__).parent.rglob("*.py")
    return "".join(file.read_text() for file in files if "release" not in file.parent.parts[-2:])


@pytest.mark.parametrize("value", public_names())
def test_a_public_name_is_documented_and_its_example_runs(value, tmp_path, monkeypatch):
    docstring, base = docstring_of(value), base_of(value)
    described = described_arguments(value)
    if value.__module__.startswith("bluefog_lite.api."):
        described |= SHARED_ARGUMENTS
    names = {"bf": bf, "torch": torch}
    own, *methods = doctest.DocTestFinder(exclude_empty=False).find(value, globs=names)
    has_example = any(line.want for line in own.examples)
    if base:
        assert base_of(base) is None, "the base is a variant too"
        described |= described_arguments(base)
        is_tested = re.search(
            rf"\b(bf|topology)\.{value.__name__}\b", source_of_the_tests() + base.__doc__
        )
        is_tested = is_tested or value.__name__ in BLUEFOGS_VALUES
        assert has_example or is_tested, "neither an example nor a test runs this variant"
    else:
        assert has_example, "no example shows a result"
        if not inspect.isclass(value) and inspect.signature(value).return_annotation is not None:
            assert section(docstring, "Returns") or section(docstring, "Yields")
    assert set(arguments_of(value)) <= described

    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    assert not any(runner.run(each).failed for each in [own, *methods])
