"""Bluefog's module names, for bluefog_lite."""

from bluefog_lite import __version__ as __version__
