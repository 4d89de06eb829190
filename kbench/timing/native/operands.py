"""Names the library behind a Python operator, such as the `@` in `a @ b`.

`sys.monitoring` does not show an operator's operands. So the loads before it are replayed against the frame's
variables, without running any of the user's code.
"""

import dis
import inspect
import itertools
from collections.abc import Container, Sequence
from types import CodeType, FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import torch

from kbench.timing.native.callees import PYTHON, TORCH, UNKNOWN_LIBRARY, library_of, library_of_class

# How each operator is written, and how many values it takes from the stack.
_FORMS = {
    "BINARY_OP": ("a {} b", 2),
    "COMPARE_OP": ("a {} b", 2),
    "CONTAINS_OP": ("a in b", 2),
    "UNARY_NEGATIVE": ("-a", 1),
    "UNARY_INVERT": ("~a", 1),
    "BINARY_SUBSCR": ("a[i]", 2),
    "BINARY_SLICE": ("a[i]", 3),
    "STORE_SUBSCR": ("a[i] = b", 2),
    "STORE_SLICE": ("a[i] = b", 3),
}
# These take steps of an iterator, which are native work if it is one such as map(kernel, arrays).
_ITERATIONS = ("FOR_ITER", "UNPACK_SEQUENCE", "LIST_EXTEND")
ITERATION_LABEL = f"{UNKNOWN_LIBRARY}: next(a)"
_OPCODES = {dis.opmap[name] for name in (*_FORMS, *_ITERATIONS) if name in dis.opmap}
_FOR_ITER = dis.opmap["FOR_ITER"]
_LOOP_EXIT_BYTES = (0, 2, 4)  # a loop that ends skips up to two instructions at its target
_CACHE, _EXTENDED_ARG = dis.opmap["CACHE"], dis.opmap["EXTENDED_ARG"]
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL")
_LOOK_BACK = 60  # instructions; an operand that was loaded earlier stays unknown
_SEQUENCES = (list, tuple, str, bytes, set, dict)
_UNKNOWN: Any = object()


def operators_in(code: CodeType) -> dict[int, tuple[int, ...]]:
    """By the offset of each operator, the offsets of the instructions that can run next."""
    bytecode = code.co_code
    offsets = [offset for offset in range(0, len(bytecode), 2) if bytecode[offset] != _CACHE]
    operators = {}
    for offset, following in itertools.pairwise(offsets):
        if bytecode[offset] == _FOR_ITER:
            target = following + 2 * _argument(bytecode, offset)
            operators[offset] = (following, *(target + skipped for skipped in _LOOP_EXIT_BYTES))
        elif bytecode[offset] in _OPCODES:
            operators[offset] = (following,)
    return operators


def _argument(bytecode: bytes, offset: int) -> int:
    is_extended = offset > 0 and bytecode[offset - 2] == _EXTENDED_ARG
    return bytecode[offset + 1] + (_argument(bytecode, offset - 2) << 8 if is_extended else 0)


def operator_label(
    frame: FrameType, instructions: Sequence[dis.Instruction], offset: int, number_calls: Container[int]
) -> str | None:
    """A kernel name such as "numpy: a @ b", or None if the interpreter or torch does the work.

    `number_calls` holds the offsets of the calls that are known to give a plain number.
    """
    place = next(place for place, instruction in enumerate(instructions) if instruction.offset == offset)
    if instructions[place].opname in _ITERATIONS:
        return ITERATION_LABEL
    stack: list[Any] = []
    for instruction in instructions[max(0, place - _LOOK_BACK) : place]:
        _replay(instruction, stack, frame)
        if instruction.offset in number_calls:
            stack[-1] = 0
    operator = instructions[place]
    operands = [_UNKNOWN] if operator.is_jump_target else _take_operands(operator, stack)
    library = _library_of_value(_deciding_operand(operands))
    if library == UNKNOWN_LIBRARY and library_of(frame.f_globals.get("__name__")) == TORCH:
        return None  # torch's own code works on tensors, whose operators Kineto records
    return None if library in (PYTHON, TORCH) else f"{library}: {_form(operator)}"


def _form(operator: dis.Instruction) -> str:
    symbol = operator.argrepr.removeprefix("bool(").removesuffix(")")
    return "a[i]" if symbol == "[]" else _FORMS[operator.opname][0].format(symbol)


def _take_operands(operator: dis.Instruction, stack: list[Any]) -> list[Any]:
    """Those that can decide who does the work: of a subscript or `in`, the container alone."""
    operands = _pop(stack, _FORMS[operator.opname][1])
    if _form(operator).startswith("a[i]"):
        return operands[:1]
    return operands[1:] if operator.opname == "CONTAINS_OP" else operands


def _deciding_operand(operands: list[Any]) -> Any:
    """A tensor takes over from an array, and an array from a number. A string or a list mixes with neither."""

    def rank(value: Any) -> int:
        library = _library_of_value(value)
        if value is _UNKNOWN:
            return 1
        if library == PYTHON:
            return 2 if isinstance(value, _SEQUENCES) else 0
        return 4 if library == TORCH else 3

    return max(operands, key=rank)


def _library_of_value(value: Any) -> str:
    if value is _UNKNOWN:
        return UNKNOWN_LIBRARY
    if isinstance(value, torch.Tensor):
        return TORCH
    return PYTHON if isinstance(value, _SEQUENCES) else library_of_class(type(value))


def _replay(instruction: dis.Instruction, stack: list[Any], frame: FrameType) -> None:
    """Apply `instruction` to a stack of values, in which a result is represented by a value of its kind."""
    name = instruction.opname
    effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    if instruction.is_jump_target:
        stack.clear()
    if name.startswith(_VARIABLE_LOADS) or name == "STORE_FAST_LOAD_FAST":
        variables = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        if name.startswith("STORE"):
            _pop(stack, 1)
            variables, effect = variables[1:], 1
        stack += [_variable(frame, variable) for variable in variables] + [_UNKNOWN] * (effect - len(variables))
    elif name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
        stack.append(instruction.argval)
    elif name == "COPY":  # as in `self.count += 1`
        stack.append(stack[-instruction.argval] if len(stack) >= instruction.argval else _UNKNOWN)
    elif name == "PUSH_NULL":
        stack.append(_UNKNOWN)
    elif name == "LOAD_ATTR" and effect == 0:
        stack.append(_attribute(_pop(stack, 1)[0], instruction.argval))
    elif name in _FORMS and not name.startswith("STORE"):
        stack.append(_result(instruction, _take_operands(instruction, stack)))
    elif name.startswith(("BUILD_", "LIST_EXTEND")):
        _pop(stack, 1 - effect)
        stack.append([])
    elif name.startswith("SWAP"):
        stack.clear()
    elif instruction.opcode != _EXTENDED_ARG:
        _pop(stack, max(1, 1 - effect))
        stack += [_UNKNOWN] * max(1, 1 + effect)


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() if stack else _UNKNOWN for _ in range(count)][::-1]


def _variable(frame: FrameType, name: str) -> Any:
    return frame.f_locals.get(name, frame.f_globals.get(name, _UNKNOWN))


def _attribute(owner: Any, name: str) -> Any:
    if owner is _UNKNOWN:
        return _UNKNOWN
    value = inspect.getattr_static(owner, name, _UNKNOWN)
    if isinstance(value, MemberDescriptorType | GetSetDescriptorType):  # a slot, or a field of a native object
        return getattr(owner, name, _UNKNOWN)
    return _UNKNOWN if hasattr(type(value), "__get__") else value


def _result(operator: dis.Instruction, operands: list[Any]) -> Any:
    value = _deciding_operand(operands)
    if _form(operator) == "a[i]" and isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        kinds = {type(item) for item, _ in zip(items, range(_LOOK_BACK), strict=False)}
        return next(iter(items)) if len(kinds) == 1 else _UNKNOWN
    return value
