"""The process that isolated.py starts. It reads a Job from standard input, and answers on standard output."""

import os
import pickle
import signal
import sys
from collections.abc import Callable

from kbench.errors import BadInputError, KbenchError, describe
from kbench.ops.replay.isolated import Job, WorkerError
from kbench.timing.turns import speak_for_parent


def _work(job: Job, answer: Callable[[object], None]) -> None:
    # Whatever these print as they load must not land among the answers.
    from kbench.families.family import Declined
    from kbench.families.run import run_family
    from kbench.ops.replay.family import ReplayFamily, likeliest_types, working_call
    from kbench.ops.replay.file import benchmark_source
    from kbench.timing.devices.choose import device_for

    chosen, list_types = [job.groups[place] for place in job.rows], likeliest_types(job.groups)
    device = device_for(job.settings)
    try:
        if job.writes_source:
            for group in chosen:
                answer(benchmark_source(working_call(group, list_types, device), group))
        else:
            run_family(ReplayFamily(chosen, list_types, device, job.settings, answer))
    except BadInputError:  # an option is wrong, for every row alike
        raise
    except Exception as error:
        raise WorkerError(str(error) if isinstance(error, Declined) else describe(error)) from error


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command answers Ctrl-C, and ends this process
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    speak_for_parent()
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)

        def answer(value: object) -> None:
            pickle.dump(value, answers)
            answers.flush()

        try:
            _work(pickle.load(sys.stdin.buffer), answer)
        except KbenchError as error:
            answer(error)


if __name__ == "__main__":
    main()
