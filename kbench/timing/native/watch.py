"""Opens a profiler range round each piece of native work that a survey found."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from kbench.timing.native.callees import native_callee
from kbench.timing.native.hooks import DISABLE, EVENTS, EXCEPTION_EVENTS, PYTHON_FRAME_EVENTS, Hooks, Running, Sites
from kbench.torch_private import light_range

# A function is known by the id of its code, which Sites keeps alive: hashing code is slow.
Place = tuple[int, int]  # that id, and an offset


@dataclass
class NativeWork:
    """Where a call does native work."""

    sites: dict[int, Sites] = field(default_factory=dict)
    operator_labels: dict[Place, str] = field(default_factory=dict)
    callee_names: set[str] = field(default_factory=set)
    ignored_names: set[str] = field(default_factory=set)  # native calls that only wait, or only pass work on
    uses_other_threads: bool = False

    @property
    def event_names(self) -> set[str]:
        return self.callee_names | set(self.operator_labels.values())

    def sites_of(self, code: CodeType) -> Sites:
        return self.sites.setdefault(id(code), Sites(code))

    @classmethod
    def joined(cls, parts: Iterable["NativeWork"]) -> "NativeWork":
        whole = cls()
        for part in parts:
            for sites in part.sites.values():
                own = whole.sites_of(sites.code)
                own.calls |= sites.calls
                own.operators |= sites.operators
                own.is_callback |= sites.is_callback
            whole.operator_labels |= part.operator_labels
            whole.callee_names |= part.callee_names
            whole.ignored_names |= part.ignored_names
            whole.uses_other_threads |= part.uses_other_threads
        whole.ignored_names -= whole.callee_names
        return whole


@contextlib.contextmanager
def watching(work: NativeWork) -> Iterator[None]:
    if not work.sites:
        yield
        return
    with _Watch(work).installed() as tool, contextlib.ExitStack() as undo:
        sys.monitoring.set_events(tool, EXCEPTION_EVENTS)
        for sites in work.sites.values():
            events = EVENTS.CALL if sites.calls else 0
            events |= EVENTS.INSTRUCTION if sites.operators else 0
            events |= PYTHON_FRAME_EVENTS if sites.is_callback else 0
            sys.monitoring.set_local_events(tool, sites.code, events)
            undo.callback(sys.monitoring.set_local_events, tool, sites.code, 0)
        yield


class _Watch(Hooks):
    """Every other bytecode turns its events off the first time that it runs, and costs nothing after that."""

    def __init__(self, work: NativeWork) -> None:
        super().__init__()
        self._work = work
        self._operator_ends = {
            (key, end) for key, sites in work.sites.items() for ends in sites.operators.values() for end in ends
        }

    def enter_call(self, frame: FrameType, offset: int, callee: Any, first_argument: Any) -> Any:
        code = frame.f_code
        if offset not in self._work.sites[id(code)].calls:
            return DISABLE
        native = native_callee(callee, first_argument, frame)
        if native is None or native.name in self._work.ignored_names:
            return None
        return Running(light_range(native.name), code, offset, False, native.includes_python)

    def enter_instruction(self, frame: FrameType, offset: int) -> Any:
        code = frame.f_code
        place = id(code), offset
        if label := self._work.operator_labels.get(place):
            return Running(light_range(label), code, offset, True)
        return None if place in self._operator_ends else DISABLE
