"""Failures that kbench can explain. The command line prints them without a traceback."""

import contextlib
import signal
from collections.abc import Iterator

_SIGNAL_STATUSES = range(129, 160)


class KbenchError(RuntimeError):
    """The run failed. The message gives the cause and, where there is one, the cure."""

    exit_status = 1


class BadInputError(KbenchError, ValueError):
    """An option or an input file is wrong."""

    exit_status = 2


def is_signalled_exit(error: BaseException) -> bool:
    """Whether it comes from the command's handler of a signal, and not from a user's code that called sys.exit."""
    return isinstance(error, SystemExit) and error.code in _SIGNAL_STATUSES


def describe_signal(number: int) -> str:
    """What happened to a process that this signal ended."""
    hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
    return f"was ended by {signal.Signals(number).name}{hint}"


def describe(error: BaseException) -> str:
    """One line on an exception from code that is not kbench's."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, KbenchError) else f"{type(error).__name__}: {first_line}"


@contextlib.contextmanager
def blaming(option: str) -> Iterator[None]:
    """Name the option or file behind any bad input found inside."""
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"{option}: {error}") from error
