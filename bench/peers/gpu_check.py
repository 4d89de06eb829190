"""Everything that needs a GPU, within a time limit and with no network. docs/gpu.md describes it.

It uses the standard library alone, so that it can report any package that is missing.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORRECTNESS, SPEED = "correctness", "speed"
MISSED_TARGET = 3  # the exit status of a speed script that ran well, and of this one
NO_TESTS = 5  # pytest's, when a file skips itself for lack of a package
PASSING = "ok", "skipped"
SHOWN_LINES = 25
UNTIMED_TESTS = "tests/embeddings/"  # they mostly compile, and can share the GPU; any others get it to themselves
TRACED = {
    "embeddings": "embeddings nbit-device-with-spec --batches 2",
    "embeddings-graph": "embeddings nbit-device-with-spec --batches 2 --backend kbench --cuda-graph",
    "resnet18": "model resnet18 --batch-size 2",
}


@dataclass(frozen=True)
class Step:
    name: str
    kind: str
    arguments: list  # for Python
    figures: Path | None = None  # the JSON that it writes


def stages(device, scratch, out):
    """Each stage's steps, which run at the same time, and the share of the time limit by which they must end."""
    doctor = ["-m", "kbench", "doctor", "--device", device, "--commands", "--json", out / "doctor.json"]
    yield [Step("doctor", CORRECTNESS, doctor)], 0.25
    builds = script_step(ROOT / "bench/peers/gpu_builds.py", ["sm_90"], scratch)
    tests = list(test_steps())
    untimed = [step for step in tests if step.name.startswith(UNTIMED_TESTS)]
    yield [*untimed, *trace_steps(device, scratch), builds], 0.55
    yield from (([step], 0.75) for step in tests if step not in untimed)
    for script in [ROOT / "bench/peers/gpu.py", *sorted(ROOT.glob("bench/peers/gpu_speed_*.py"))]:
        yield [script_step(script, ["--device", device], scratch)], 1.0


def test_steps():
    """A process for each file, since a fault on the GPU fails everything after it in the same process."""
    for path in sorted(ROOT.glob("tests/**/test_*.py")):
        if "mark.gpu" in path.read_text():
            name = str(path.relative_to(ROOT))
            yield Step(name, CORRECTNESS, ["-m", "pytest", "-v", "-ra", "--tb=short", "-m", "gpu", name])


def trace_steps(device, scratch):
    for name, line in TRACED.items():
        if device != "cpu" or "--cuda-graph" not in line:
            options = ["--device", device, "--iters", "3", "--trace-url", scratch / f"{name}.json.gz"]
            yield Step(f"trace of {name}", CORRECTNESS, ["-m", "kbench", *line.split(), *options])


def script_step(script, options, scratch):
    figures = scratch / f"{script.stem}.json"
    return Step(script.name, SPEED, [script, *options, "--json", figures], figures)


def environment_with(wheels, scratch):
    """Wheels are unpacked, not installed, so the machine needs no pip and stays as it was."""
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "site")
    search_path = [str(ROOT), str(scratch / "site"), os.environ.get("PYTHONPATH")]
    python_path = os.pathsep.join(filter(None, search_path))
    return {**os.environ, "PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}


def run_step(step, environment, deadline_s):
    """Its entry in the summary, and its output."""
    start_s, status, output = time.monotonic(), None, ""
    if start_s < deadline_s:
        status, output = run_python(step.arguments, environment, deadline_s - start_s)
    if status == MISSED_TARGET and step.kind == SPEED:
        verdict = "missed"
    elif status == NO_TESTS and "pytest" in step.arguments:
        verdict = "skipped"
    else:
        verdict = {0: "ok", None: "out of time"}.get(status, "FAILED")
    entry = {"step": step.name, "kind": step.kind, "verdict": verdict, "time_s": round(time.monotonic() - start_s, 1)}
    with contextlib.suppress(OSError, ValueError):  # it may have ended before it wrote them
        entry["figures"] = step.figures and json.loads(step.figures.read_text())
    return entry, output


def run_python(arguments, environment, limit_s):
    """The exit status, or None if it ran out of time; and what it printed."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**environment, "KBENCH_CACHE_DIR": cache},  # a tiling tuned beside other steps must not be kept
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its children, which would keep the GPU busy
            process.wait()
        log.seek(0)
        return status, log.read()


def write_down(entries, output, scratch, out):
    """After every step, so that nothing is lost if the machine goes away."""
    line = "{verdict:12}{kind:13}{step} ({time_s} s)".format(**entries[-1])
    with (out / "log.txt").open("a") as log:
        print(f"==== {line}\n{output}", file=log)
    (out / "summary.json").write_text(json.dumps(entries, indent=1))
    with zipfile.ZipFile(out / "traces.zip", "w") as archive:
        for trace in scratch.glob("*.json.gz"):
            archive.write(trace, trace.name)
    ending = [] if entries[-1]["verdict"] in PASSING else output.splitlines()[-SHOWN_LINES:]
    print(line, *ending, sep="\n    ", flush=True)


def exit_status(entries):
    """A speed script that breaks is a failure too. One that is slow, or is cut short, is not."""
    unmet = [entry for entry in entries if entry["verdict"] not in PASSING]
    failed = [entry for entry in unmet if entry["kind"] == CORRECTNESS or entry["verdict"] == "FAILED"]
    missed = [entry for entry in unmet if entry not in failed]
    print(f"\nfailures: {', '.join(entry['step'] for entry in failed) or 'none'}")
    print(f"speed targets not reached: {', '.join(entry['step'] for entry in missed) or 'none'}")
    return 1 if failed else MISSED_TARGET if missed else 0


def run_stages(all_stages, environment, limit_s, scratch, out):
    start_s, entries = time.monotonic(), []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for steps, share in all_stages:
            for running in [pool.submit(run_step, step, environment, start_s + share * limit_s) for step in steps]:
                entry, output = running.result()
                entries.append(entry)
                write_down(entries, output, scratch, out)
    return exit_status(entries)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu rehearses the check.")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-check")
    parser.add_argument("--wheels", type=Path, default=ROOT / ".whl")
    parser.add_argument("--limit-s", type=float, default=570)
    options = parser.parse_args()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for earlier in ("log.txt", "doctor.json"):
        (out / earlier).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="kbench-") as folder:
        scratch = Path(folder)
        environment = environment_with(options.wheels, scratch)
        sys.exit(run_stages(stages(options.device, scratch, out), environment, options.limit_s, scratch, out))


if __name__ == "__main__":
    main()
