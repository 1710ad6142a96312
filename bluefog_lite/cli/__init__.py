"""The commands: arguments in, text out. Importing this does not load torch."""
