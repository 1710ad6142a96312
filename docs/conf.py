"""The site. Its source folder is the checkout, so that a link means the same here as on GitHub."""

import enum
import importlib
import inspect
import re
import shutil

from docutils.parsers.rst import Directive

import bluefog_lite

project = "bluefog-lite"
release = bluefog_lite.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**", "topology/**"]
include_patterns += ["benchmarks/README.md"]
exclude_patterns = [".*", "build"]

html_theme = "furo"
html_title = project
html_show_copyright = html_copy_source = False
myst_heading_anchors = 4

default_role = "py:obj"  # a name in backticks is a link if it is public, and otherwise code
add_module_names = False
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False


class PublicNames(Directive):
    """An entry for each name in a module's `__all__`, but for those that a submodule has too."""

    required_arguments = 1

    def run(self):
        module = importlib.import_module(self.arguments[0])
        values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        below = [
            name for each in values.values() if inspect.ismodule(each) for name in each.__all__
        ]
        lines = [f".. module:: {module.__name__}", ""]
        for name, value in values.items():
            if name not in below and not inspect.ismodule(value):
                lines += [*entry(name, value), ""]
        self.state_machine.insert_input(lines, module.__name__)
        return []


def entry(name, value):
    if not inspect.isclass(value):
        return [f".. autofunction:: {name}"]
    if issubclass(value, enum.Enum):
        return [f".. autoclass:: {name}()", "   :members:", "   :undoc-members:"]
    if value is bluefog_lite.Handle:  # the rest of it is the engine's
        return [f".. autoclass:: {name}()", "   :members: poll, wait", "   :undoc-members:"]
    if value is bluefog_lite.Group:  # Its docstring has the one attribute that is public.
        return [f".. autoclass:: {name}()"]
    # What it inherits from our private classes is shown, as it has no entry of its own.
    public = [getattr(bluefog_lite, each) for each in bluefog_lite.__all__]
    skipped = [
        base.__name__
        for base in value.__mro__[1:]
        if base in public or not base.__module__.startswith("bluefog_lite")
    ]
    return [
        f".. autoclass:: {name}",
        "   :members:",
        f"   :inherited-members: {', '.join(skipped)}",
    ]


def prepare_docstring(app, kind, name, value, options, lines):
    if kind in ("attribute", "property"):  # or napoleon takes the words before a colon for a type
        lines[:0] = ["..", ""]
    if kind == "function":
        link_shared_arguments(value, lines)


def link_shared_arguments(function, lines):
    """Docstrings leave out the arguments that the top of the reference describes."""
    if not function.__module__.startswith("bluefog_lite.api."):
        return
    parameters = inspect.signature(function).parameters
    for name in ("name", "group"):
        is_described = any(line.startswith(f"    {name}:") for line in lines)
        if name in parameters and not is_described and "Args:" in lines:
            end = lines.index("", lines.index("Args:"))
            lines.insert(end, f"    {name}: See :ref:`the shared arguments <shared-arguments>`.")


def add_navigation(app, page, source):
    """The sidebar has the pages of the README's table, in its order, and then any others."""
    if page == root_doc:
        table = "".join(re.findall(r"(?m)^\|.*", source[0]))
        listed = re.findall(r"\]\(([\w/-]+)\.(?:md|rst)\)", table)
        pages = dict.fromkeys([*listed, *sorted(app.env.found_docs - {root_doc})])
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```"])


def add_index(app, error):
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.add_directive("public-names", PublicNames)
    app.connect("autodoc-process-docstring", prepare_docstring, priority=100)
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
