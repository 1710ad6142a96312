"""Every public function and class documents its arguments, and has an example that runs."""

import doctest
import enum
import inspect
import re

import pytest
import torch

import bluefog_lite as bf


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
    """Users do not construct exceptions, enums or protocols, nor what an operation returns."""
    if inspect.isclass(value):
        is_special = issubclass(value, BaseException | enum.Enum) or value in (bf.Handle, bf.Group)
        if is_special or getattr(value, "_is_protocol", False):
            return []
    parameters = inspect.signature(value).parameters.values()
    return [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]


@pytest.mark.parametrize("value", public_names())
def test_a_public_name_is_documented_and_its_example_runs(value, tmp_path, monkeypatch):
    docstring = inspect.cleandoc(value.__doc__ or "")
    described = re.findall(r"^    \**(\w+):", section(docstring, "Args"), re.MULTILINE)
    assert set(arguments_of(value)) <= set(described)
    if not inspect.isclass(value) and inspect.signature(value).return_annotation is not None:
        assert section(docstring, "Returns") or section(docstring, "Yields")

    monkeypatch.chdir(tmp_path)
    names = {"bf": bf, "torch": torch}
    own, *methods = doctest.DocTestFinder(exclude_empty=False).find(value, globs=names)
    assert any(line.want for line in own.examples), "no example shows a result"
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
    assert not any(runner.run(each).failed for each in [own, *methods])
