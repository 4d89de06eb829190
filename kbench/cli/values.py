"""Kinds of option value, and helpers for declaring options."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import click

Decorator = Callable[[Any], Any]
Options = Mapping[str, Any]  # as click gives them; a command reads them once, into frozen settings

POSITIVE = click.IntRange(min=1)

top_option = click.option("--top", type=POSITIVE, default=12, help="Kernels to list.")


class Finite(click.FloatRange):
    """click's own range lets nan and inf through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class CommaList(click.ParamType):
    name = "list"

    def __init__(self, item: click.ParamType) -> None:
        self._item = item

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        if isinstance(value, tuple):
            return value
        return tuple(self._item.convert(entry.strip(), param, ctx) for entry in str(value).split(","))


def choice(names: Any) -> click.Choice:
    return click.Choice(list(names), case_sensitive=False)


def option_group(*decorators: Decorator) -> Decorator:
    """Several options as one decorator, listed in this order."""

    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def was_given(name: str) -> bool:
    """Whether the user typed the option, as against leaving it at its default."""
    return click.get_current_context().get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
