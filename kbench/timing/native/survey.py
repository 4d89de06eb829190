"""Follows a few untimed calls, bytecode by bytecode, to find where they do native work."""

import dis
import inspect
import operator
import resource
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter_ns, process_time_ns
from types import CodeType, FrameType, FunctionType
from typing import Any

from kbench.timing.native.callees import UNKNOWN_LIBRARY, Callee, gives_a_number, native_callee, starts_lazy_work
from kbench.timing.native.hooks import DISABLE, EVENTS, EXCEPTION_EVENTS, PYTHON_FRAME_EVENTS, Hooks, Running, Sites
from kbench.timing.native.operands import ITERATION_LABEL, operator_label, operators_in
from kbench.timing.native.watch import NativeWork, Place

_LOOKS_PER_SITE = 2000  # after that a bytecode runs at full speed, so a long loop does not slow the survey
_SLOW_NS = 1000  # the interpreter's own bytecodes take a small part of this
_SURELY_SLOW_NS = 3000  # and stay under this even with cold caches
_COLD_FACTOR = 10  # how much slower a bytecode can be the only time that it runs
_WAITING_CPU_SHARE = 0.2
_SUSPENDING_FLAGS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LONG_SURVEY_NS = 100_000_000


@dataclass
class _Spans:
    """How long native code ran each time, for one callee or one operator."""

    count: int = 0
    total_ns: int = 0
    longest_ns: int = 0
    surely_slow_count: int = 0
    most_cpu_share: float = 0.0
    evicted_count: int = 0
    calls_python: bool = False
    places: set[Place] = field(default_factory=set)

    def add(self, elapsed_ns: int, cpu_ns: int, was_only_evicted: bool) -> None:
        self.count += 1
        self.evicted_count += was_only_evicted
        self.total_ns += elapsed_ns
        self.longest_ns = max(self.longest_ns, elapsed_ns)
        self.surely_slow_count += elapsed_ns >= _SURELY_SLOW_NS
        self.most_cpu_share = max(self.most_cpu_share, cpu_ns / max(1, elapsed_ns))

    @property
    def typical_ns(self) -> float:
        """The mean without the longest span, since an interrupt or a cold cache can stretch any one."""
        if self.count <= 1:
            return self.total_ns / _COLD_FACTOR
        return (self.total_ns - self.longest_ns) / (self.count - 1)

    @property
    def is_slow(self) -> bool:
        return self.typical_ns >= _SLOW_NS

    @property
    def is_surely_slow(self) -> bool:
        """The test where duration is the only sign of native work."""
        # A call that calls Python back also has short spans at its two ends.
        return self.is_slow and self.surely_slow_count > self.count / (3 if self.calls_python else 2)

    @property
    def is_waiting(self) -> bool:
        """Other programs can take most of a span, which then looks like a wait. Now and then they hide a true one."""
        return self.most_cpu_share < _WAITING_CPU_SHARE and self.evicted_count <= self.count / 2


class _Stopwatch:
    def __init__(self, spans: _Spans, when_slow: Callable[[], None] | None = None) -> None:
        self._spans, self._when_slow = spans, when_slow
        self._start_ns = self._start_cpu_ns = 0
        self._start_switches = 0, 0

    def __enter__(self) -> None:
        self._spans.calls_python |= bool(self._start_ns)  # it is entered again after each callback
        self._start_switches = _context_switches()
        self._start_cpu_ns = process_time_ns()
        self._start_ns = perf_counter_ns()

    def __exit__(self, *_: object) -> None:
        elapsed_ns = perf_counter_ns() - self._start_ns
        cpu_ns = process_time_ns() - self._start_cpu_ns
        waits, evictions = map(operator.sub, _context_switches(), self._start_switches)
        self._spans.add(elapsed_ns, cpu_ns, was_only_evicted=bool(evictions and not waits))
        if self._when_slow and elapsed_ns >= _SLOW_NS:
            self._when_slow()


def _context_switches() -> tuple[int, int]:
    """How often this process has given up a core, and how often one was taken from it."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_nvcsw, usage.ru_nivcsw


def survey(make_calls: Callable[[], int]) -> NativeWork:
    """`make_calls` returns how many calls it made."""
    hooks = _Survey()
    start_ns = perf_counter_ns()
    with hooks.installed() as tool:
        sys.monitoring.set_events(tool, EVENTS.CALL | EVENTS.INSTRUCTION | PYTHON_FRAME_EVENTS | EXCEPTION_EVENTS)
        calls = make_calls()
    return hooks.findings(is_long=(perf_counter_ns() - start_ns) / calls > _LONG_SURVEY_NS)


class _Survey(Hooks):
    def __init__(self) -> None:
        super().__init__()
        self._sites: dict[int, Sites] = {}
        self._operators_before: defaultdict[Place, list[Place]] = defaultdict(list)
        self._has_lazy_work = False
        self._gives_numbers: dict[Place, bool] = {}  # of each call, whether all its results have been plain numbers
        self._callers: dict[int, Place] = {}  # of the Python functions that are running
        self._call_looks, self._operator_looks, self._frame_looks = Counter[Place](), Counter[Place](), Counter[int]()
        self._callees: defaultdict[Callee, _Spans] = defaultdict(_Spans)
        self._operators: defaultdict[Place, _Spans] = defaultdict(_Spans)
        self._labels: dict[Place, str | None] = {}
        self._instructions: dict[int, list[dis.Instruction]] = {}
        self._own_thread = get_ident()

    def enter_call(self, frame: FrameType, offset: int, callee: Any, first_argument: Any) -> Any:
        code = self._sites_of(frame.f_code).code
        place = id(code), offset
        self._call_looks[place] += 1
        if self._call_looks[place] > _LOOKS_PER_SITE:
            return DISABLE
        if type(callee) is FunctionType:
            self._callers[id(callee.__code__)] = place
        else:
            self._note_result(place, gives_a_number(callee))
        native = native_callee(callee, first_argument, frame)
        if native is None:
            self._has_lazy_work |= starts_lazy_work(callee, first_argument, frame)
            return None
        if self._is_inside_a_whole():
            return None
        self._callees[native].places.add(place)
        return Running(_Stopwatch(self._callees[native]), code, offset, False, native.includes_python)

    def enter_instruction(self, frame: FrameType, offset: int) -> Any:
        sites = self._sites_of(frame.f_code)
        place = id(sites.code), offset
        if offset in sites.operators:
            self._operator_looks[place] += 1
            if self._operator_looks[place] <= _LOOKS_PER_SITE:
                stopwatch = _Stopwatch(self._operators[place], lambda: self._label(frame, place))
                return Running(stopwatch, sites.code, offset, True)
        may_end_a_span = any(self._operator_looks[p] <= _LOOKS_PER_SITE for p in self._operators_before.get(place, ()))
        return None if may_end_a_span else DISABLE

    def python_frame(self, code: CodeType, is_callback: bool) -> Any:
        sites = self._sites_of(code)
        sites.is_callback |= is_callback
        self._frame_looks[id(code)] += 1
        return DISABLE if self._frame_looks[id(code)] > _LOOKS_PER_SITE and not sites.is_callback else None

    def python_result(self, code: CodeType, value: Any) -> None:
        if (caller := self._callers.pop(id(code), None)) and not code.co_flags & _SUSPENDING_FLAGS:
            self._note_result(caller, type(value) in (int, float, bool))

    def _note_result(self, call: Place, is_number: bool) -> None:
        self._gives_numbers[call] = is_number and self._gives_numbers.get(call, True)

    def _sites_of(self, code: CodeType) -> Sites:
        key = id(code)
        if key not in self._sites:
            operators = operators_in(code)
            for offset, ends in operators.items():
                for end in ends:
                    self._operators_before[key, end].append((key, offset))
            self._sites[key] = Sites(code, operators=operators)
        return self._sites[key]

    def _label(self, frame: FrameType, place: Place) -> None:
        """Asked while the operands' variables are still in `frame`."""
        key, offset = place
        if place not in self._labels:
            if key not in self._instructions:
                self._instructions[key] = list(dis.get_instructions(frame.f_code))
            instructions = self._instructions[key]
            number_calls = {step.offset for step in instructions if self._gives_numbers.get((key, step.offset))}
            self._labels[place] = operator_label(frame, instructions, offset, number_calls)

    def findings(self, is_long: bool) -> NativeWork:
        work = NativeWork(uses_other_threads=bool(self._running.keys() - {self._own_thread}))
        followed = []
        for callee, spans in self._callees.items():
            if self._is_work(callee, spans, is_long):
                followed.append(spans)
                work.callee_names.add(callee.name)
                for key, offset in spans.places:
                    work.sites_of(self._sites[key].code).calls.add(offset)
            else:
                work.ignored_names.add(callee.name)
        for (key, offset), spans in self._operators.items():
            label = self._labels.get((key, offset)) or ""
            if label == ITERATION_LABEL and not self._has_lazy_work:
                continue
            is_slow = spans.is_surely_slow if label.startswith(UNKNOWN_LIBRARY) else spans.is_slow
            if spans.calls_python:  # mostly an operator that a class defines in Python, with nothing native round it
                is_slow = spans.typical_ns >= _COLD_FACTOR * _SLOW_NS
            if label and is_slow and not spans.is_waiting:
                followed.append(spans)
                work.operator_labels[key, offset] = label
                work.sites_of(self._sites[key].code).operators[offset] = self._sites[key].operators[offset]
        if any(spans.calls_python for spans in followed):
            for sites in self._sites.values():
                if sites.is_callback:
                    work.sites_of(sites.code).is_callback = True
        return work

    def _is_work(self, callee: Callee, spans: _Spans, is_long: bool) -> bool:
        if callee.includes_python:
            return True
        if spans.is_slow if callee.is_certain else spans.is_surely_slow:
            return not spans.is_waiting
        # A quick native call is a kernel too, unless it only passes its work to Python, or comes so many times
        # that the capture would not fit in memory.
        is_endless = is_long and any(self._call_looks[place] > _LOOKS_PER_SITE for place in spans.places)
        return callee.is_certain and not spans.calls_python and not is_endless
