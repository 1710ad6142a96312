"""The `bluefog COMMAND` command, which runs one of the tools in `tools/`."""

import argparse
import sys

from bluefog_lite import __version__
from bluefog_lite.cli.tools import (
    bench,
    dashboard,
    doctor,
    export,
    status,
    store,
    timeline,
    topology,
)
from bluefog_lite.errors import BluefogError

TOOLS = {
    "status": status,
    "dashboard": dashboard,
    "doctor": doctor,
    "bench": bench,
    "topology": topology,
    "timeline": timeline,
    "store": store,
    "export": export,
}


def main() -> int:
    """Run the tool that the command line names, and return its exit code."""
    parser = argparse.ArgumentParser(prog="bluefog", description="Tools for bluefog_lite.")
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in TOOLS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args()
    try:
        code: int = arguments.run(arguments)
    except (BluefogError, OSError, ValueError) as error:
        parser.exit(1, f"bluefog: {error}\n")
    return code


if __name__ == "__main__":
    sys.exit(main())
