"""The code blocks of every Markdown page are true.

A `python` block runs on four simulated ranks, unless it starts a simulation itself. One without
imports is a fragment, and follows PREAMBLE. One that cannot run here has the line
`<!-- not run: the reason -->` above it, and only its calls of `bf` are checked.

Of an `sh` block, our commands and scripts run until they have parsed their flags. The files, make
targets and extras that it names must exist.
"""

import argparse
import ast
import importlib
import inspect
import re
import runpy
import shlex
import shutil
import sys
import textwrap
import tomllib
from importlib.machinery import ModuleSpec
from typing import NamedTuple
from unittest import mock

import pytest

import bluefog_lite as bf
from tests.support.jobs import ROOT

PATTERNS = "*.md", "docs/**/*.md", "topology/*.md", "benchmarks/*.md"
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FENCE = re.compile(
    r"(?:<!-- not run: (?P<excuse>[^\n]+) -->\s*)?"
    r"^ *(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<code>.*?)^ *(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
OUR_FOLDERS = ("benchmarks/", "bluefog_lite/", "docs/", "examples/", "tests/", "topology/")
# The examples import these, which are slow to load or not installed, and parse flags without them.
UNNEEDED = (
    *("ray", "ray.train", "ray.train.torch"),
    *("sklearn", "sklearn.datasets", "transformers", "transformers.utils"),
)

PREAMBLE = """
import networkx, numpy, torch
import bluefog_lite as bf

model = torch.nn.Linear(8, 1)
inner = torch.optim.SGD(model.parameters(), lr=0.01)
optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01), model)
scheduler, epoch = torch.optim.lr_scheduler.StepLR(optimizer, 10), 0
loader = [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(3)]
loss_fn = torch.nn.functional.mse_loss
evaluate = lambda model: model(loader[0][0])
x = torch.full([3], float(bf.rank()))
first, second = bf.RingGraph(bf.size()), numpy.eye(bf.size())
"""


class Block(NamedTuple):
    place: str
    language: str
    code: str
    excuse: str | None


def blocks_of(text, page):
    for match in FENCE.finditer(text):
        line = text.count("\n", 0, match.start("code"))
        code = textwrap.dedent(match["code"])
        yield Block(f"{page}:{line}", match["language"], code, match["excuse"])


BLOCKS = [block for page in PAGES for block in blocks_of(page.read_text(), page.relative_to(ROOT))]


def each(language):
    chosen = [block for block in BLOCKS if block.language == language]
    assert chosen
    return pytest.mark.parametrize("block", chosen, ids=lambda block: block.place)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab.csv").write_text("source,target\n0,1\n1,2\n2,3\n3,0\n")
    shutil.copytree(ROOT / "topology" / "samples", tmp_path / "topology" / "samples")


def check_python(block):
    tree = ast.parse(block.code, block.place)
    if block.excuse:
        return check_calls(tree)
    code = compile(tree, block.place, "exec")
    is_fragment = not any(isinstance(node, ast.Import | ast.ImportFrom) for node in tree.body)

    def run(preamble):
        names = {"__name__": "__main__", **({"bf": bf} if is_fragment else {})}
        exec(preamble, names)
        exec(code, names)

    if "bf.simulate(" in block.code:
        return run("")
    return bf.simulate(lambda: run(PREAMBLE if is_fragment else ""), 4, seed=0)


def check_calls(tree):
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and re.fullmatch(r"bf(\.\w+)+", ast.unparse(call.func)):
            signature = inspect.signature(eval(ast.unparse(call.func)))
            signature.bind(*call.args, **{word.arg: word.value for word in call.keywords})


class Parsed(BaseException):
    """Ends a command as soon as it has its arguments."""


def parse(main, words):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args, **kwargs):
        raise Parsed(parse_args(*args, **kwargs))

    with (
        mock.patch.object(sys, "argv", words),
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        pytest.raises(Parsed) as stop,
    ):
        main()
    return stop.value.args[0]


def check_script(words):
    script = ROOT / words[0]
    if "parse_args(" not in script.read_text():
        assert not words[1:], f"{words[0]} takes no arguments"
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [str(script.parent), *sys.path])
        for name in UNNEEDED:
            patch.setitem(sys.modules, name, mock.MagicMock(__spec__=ModuleSpec(name, None)))
        parse(lambda: runpy.run_path(str(script), run_name="__main__"), words)


def check_command(words):
    for word in words:
        if word.startswith(OUR_FOLDERS):
            assert any(ROOT.glob(word.partition("::")[0])), f"there is no {word}"
    program, *arguments = words
    program = program.removeprefix(".venv/bin/")
    if program in PROJECT["scripts"]:
        module, function = PROJECT["scripts"][program].split(":")
        parsed = parse(getattr(importlib.import_module(module), function), words)
        if program == "bfrun":
            check_command(parsed.command)
    elif program == "python" and arguments[0].startswith(OUR_FOLDERS):
        check_script(arguments)
    elif program == "make":
        targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
        assert {word for word in arguments if "=" not in word} <= set(targets)
    elif program == "pip":
        for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
            assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"])
    elif arguments:  # a variable or another launcher may stand before a command of ours
        check_command(arguments)


def check_shell(block):
    for line in block.code.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if set(word) <= set(lexer.punctuation_chars):
                commands.append([])
            else:
                commands[-1].append(word)
        for words in filter(None, commands):
            check_command(words)


def test_each_block_has_a_known_language():
    known = ("python", "sh", "text")
    assert [block.place for block in BLOCKS if block.language not in known] == []


@each("python")
def test_python(block):
    check_python(block)


@each("sh")
def test_shell(block):
    check_shell(block)


@pytest.mark.parametrize(
    "text",
    [
        "```python\nbf.allreduce(x, mean=True)\n```",
        "```python\nimport torch\nmodel\n```",
        "<!-- not run: needs a cluster -->\n\n```python\nbf.init(meeting='x')\n```",
        "```sh\nA=1 bfrun -np 2 --tag python train.py\n```",
        "```sh\ntrue && bfrun -np 2 bluefog bench --op nothing\n```",
        "```sh\nmpiexec -n 2 python examples/stragglers.py --nothing\n```",
        "```sh\npython examples/nothing.py\n```",
        "```sh\nmake nothing\n```",
        '```sh\npip install ".[nothing]"\n```',
    ],
)
def test_a_wrong_block_is_noticed(text):
    (block,) = blocks_of(text, "page")
    with pytest.raises((AssertionError, NameError, SystemExit, TypeError)):
        {"python": check_python, "sh": check_shell}[block.language](block)
