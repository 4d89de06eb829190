"""Wraps Python code as a torch operator, so that Kineto sees it on the CPU."""

import itertools
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

_numbers = itertools.count()


def as_operator(name: str, schema: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` behind the dispatcher, with a `schema` such as "(Tensor x) -> Tensor". Its Python counts as kernel time."""
    # A namespace of its own lets the same name be used again, and go when the wrapper does.
    namespace, name = f"user{next(_numbers)}", re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    library = torch.library.Library(namespace, "DEF")
    library.define(name + schema)
    library.impl(name, fn, "CompositeExplicitAutograd")
    operator = getattr(getattr(torch.ops, namespace), name).default

    def call(*arguments: Any) -> Any:
        return operator(*arguments)

    weakref.finalize(call, library._destroy)
    return call
