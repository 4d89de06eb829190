"""Kernel names short enough for a table."""

import re

_NAME_WIDTH = 56
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")
# In a generic kernel such as elementwise_kernel, only a template argument says what it computes.
_FUNCTOR = re.compile(r"\w*Functor\w*|\w+_kernel_(?:cuda|impl)\w*|\w+Ops\b")
_FIRST_ARGUMENT = re.compile(r"<(?:\w+::)*(\w+)")


def short_kernel_name(name: str, width: int = _NAME_WIDTH) -> str:
    """A C++ name without its return type, namespaces, template arguments and parameters."""
    short = name
    if "<" in name or name.startswith("void ") or re.match(r"[\w:]+\(", name):
        removed = 1
        while removed:
            short, removed = _INNERMOST_BRACKETS.subn("", short)
        short = short.removeprefix("void ").strip().rpartition("::")[2] or name
        if short in ("Kernel", "Kernel2", "device_kernel") and (inner := _FIRST_ARGUMENT.search(name)):
            short = inner[1]  # CUTLASS
        if (functor := _FUNCTOR.search(name)) and functor[0] not in short:
            short += f"<{functor[0]}>"
    return short if len(short) <= width else f"{short[: width - 3]}..."
