"""Lets `measure` work when it is typed at a debugger's prompt."""

import sys
from collections.abc import Callable

from kbench.timing.native.hooks import EVENTS, claimed_tool_id


def with_events_on[Value](work: Callable[[], Value]) -> Value:
    """A prompt runs inside the debugger's own callback, where Python sends no monitoring events at all."""
    if _events_arrive():
        return work()
    debugger = sys.monitoring.DEBUGGER_ID
    debugger_events = sys.monitoring.get_events(debugger) if sys.monitoring.get_tool(debugger) else 0
    tracer = sys.gettrace()
    # The debugger is set aside meanwhile, or it would step into the measurement.
    sys.settrace(None)
    if debugger_events:
        sys.monitoring.set_events(debugger, 0)
    try:
        return sys.call_tracing(work, ())
    finally:
        if debugger_events:
            sys.monitoring.set_events(debugger, debugger_events)
        sys.settrace(tracer)


def _events_arrive() -> bool:
    starts = []
    with claimed_tool_id() as tool:
        sys.monitoring.register_callback(tool, EVENTS.PY_START, lambda code, _: starts.append(code))
        sys.monitoring.set_local_events(tool, _probe.__code__, EVENTS.PY_START)
        _probe()
        sys.monitoring.set_local_events(tool, _probe.__code__, 0)
        sys.monitoring.register_callback(tool, EVENTS.PY_START, None)
    return bool(starts)


def _probe() -> None:
    """Calling it raises one event, if events are on."""
