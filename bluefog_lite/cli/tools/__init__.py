"""The subcommands of `bluefog`, one in each module.

A module's name is the subcommand, and its docstring is the help text. It defines
`add_arguments(parser)`, and `run(arguments)`, which returns the exit code.
"""
