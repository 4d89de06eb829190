"""`sys.monitoring` callbacks that keep a span open while native code runs, and closed while Python does."""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from kbench.errors import KbenchError

EVENTS = sys.monitoring.events
DISABLE = sys.monitoring.DISABLE
PYTHON_FRAME_EVENTS = EVENTS.PY_START | EVENTS.PY_RESUME | EVENTS.PY_RETURN | EVENTS.PY_YIELD
EXCEPTION_EVENTS = EVENTS.RAISE | EVENTS.PY_UNWIND

_TOOL_IDS = (4, 3, 5, 2, 1, 0)  # first those that no debugger, coverage tool or profiler claims

Span = contextlib.AbstractContextManager[Any]


@dataclass
class Sites:
    """The bytecodes to follow in one function, by offset."""

    code: CodeType
    calls: set[int] = field(default_factory=set)
    operators: dict[int, tuple[int, ...]] = field(default_factory=dict)  # with the offsets at which each has ended
    is_callback: bool = False  # native code calls this function


@dataclass(slots=True)
class Running:
    """Native code that has been entered and has not yet returned."""

    span: Span
    code: CodeType
    offset: int
    is_operator: bool = False
    includes_python: bool = False
    callback: FrameType | None = None  # the Python frame that it has called, during which the span is closed


class Hooks(ABC):
    def __init__(self) -> None:
        self._running: defaultdict[int, list[Running]] = defaultdict(list)  # a stack for each thread

    @abstractmethod
    def enter_call(self, frame: FrameType, offset: int, callee: Any, first_argument: Any) -> Any:
        """A Running if the callee is native, and otherwise None or DISABLE."""

    @abstractmethod
    def enter_instruction(self, frame: FrameType, offset: int) -> Any:
        """A Running if the instruction is an operator to follow, and otherwise None or DISABLE."""

    def python_frame(self, code: CodeType, is_callback: bool) -> Any:
        """Told of each Python frame that starts or ends. May return DISABLE."""
        return None

    def python_result(self, code: CodeType, value: Any) -> None:  # noqa: B027
        """Told of what each Python frame returns or yields."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[int]:
        """Yields the tool id, on which the caller turns events on."""
        callbacks: dict[Callable[..., Any], tuple[int, ...]] = {
            self._on_call: (EVENTS.CALL,),
            self._on_native_end: (EVENTS.C_RETURN, EVENTS.C_RAISE, EVENTS.RAISE),
            self._on_instruction: (EVENTS.INSTRUCTION,),
            self._on_python_start: (EVENTS.PY_START, EVENTS.PY_RESUME),
            self._on_python_end: (EVENTS.PY_RETURN, EVENTS.PY_YIELD),
            self._on_unwind: (EVENTS.PY_UNWIND,),
        }
        with claimed_tool_id() as tool, contextlib.ExitStack() as undo:
            for callback, events in callbacks.items():
                for event in events:
                    sys.monitoring.register_callback(tool, event, callback)
                    undo.callback(sys.monitoring.register_callback, tool, event, None)
            undo.callback(sys.monitoring.set_events, tool, 0)
            yield tool

    # In each callback the span opens last and closes first, so that it holds as little of the callback as can be.

    def _on_call(self, code: CodeType, offset: int, callee: Any, first_argument: Any) -> Any:
        return self._open(self.enter_call(sys._getframe(1), offset, callee, first_argument))

    def _on_native_end(self, code: CodeType, offset: int, *_: Any) -> None:
        stack = self._running[get_ident()]
        if stack and (top := stack[-1]).offset == offset and top.code is code and top.callback is None:
            top.span.__exit__(None, None, None)
            stack.pop()

    def _on_instruction(self, code: CodeType, offset: int) -> Any:
        stack = self._running[get_ident()]
        if stack and (top := stack[-1]).is_operator and top.code is code and top.callback is None:
            top.span.__exit__(None, None, None)
            stack.pop()
        return self._open(self.enter_instruction(sys._getframe(1), offset))

    def _open(self, running: Any) -> Any:
        if type(running) is not Running:
            return running
        if not self._is_inside_a_whole():
            self._running[get_ident()].append(running)
            running.span.__enter__()
        return None

    def _is_inside_a_whole(self) -> bool:
        """Inside what counts whole, such as a custom operator, following more calls would only slow it."""
        stack = self._running[get_ident()]
        return bool(stack) and stack[-1].includes_python

    def _on_python_start(self, code: CodeType, offset: int) -> Any:
        stack = self._running[get_ident()]
        if stack and (top := stack[-1]).callback is None and not top.includes_python:
            top.span.__exit__(None, None, None)
            top.callback = sys._getframe(1)
            return self.python_frame(code, is_callback=True)
        return self.python_frame(code, is_callback=False)

    def _on_python_end(self, code: CodeType, _: int, value: Any) -> Any:
        self.python_result(code, value)
        return None if self._resume(sys._getframe(1)) else self.python_frame(code, is_callback=False)

    def _on_unwind(self, *_: Any) -> None:
        self._resume(sys._getframe(1))

    def _resume(self, ended: FrameType) -> bool:
        stack = self._running[get_ident()]
        if not stack or (top := stack[-1]).callback is not ended:
            return False
        top.callback = None
        top.span.__enter__()
        return True


@contextlib.contextmanager
def claimed_tool_id() -> Iterator[int]:
    tool = next((tool for tool in _TOOL_IDS if sys.monitoring.get_tool(tool) is None), None)
    if tool is None:
        raise KbenchError("other tools hold every sys.monitoring id, and kbench needs one to see native kernels")
    sys.monitoring.use_tool_id(tool, "kbench")
    try:
        yield tool
    finally:
        sys.monitoring.free_tool_id(tool)
