"""For tools that call setup.py directly. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
