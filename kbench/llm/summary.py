"""A finished or interrupted run as a Result."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import PureWindowsPath

from kbench.llm import metrics as figures
from kbench.llm.address import ServerAddress
from kbench.llm.distortion import distorted_metrics
from kbench.llm.driver import LoadRun
from kbench.llm.exchange import Exchange
from kbench.llm.notices import find_notices
from kbench.llm.prompts import digest
from kbench.llm.settings import LlmSettings, without_nulls
from kbench.llm.tokens import TokenCounter, fill_in_counts
from kbench.results.environment import current_environment
from kbench.results.method import Method
from kbench.results.result import Notice, Params, Result
from kbench.units import counted

_CAUSES_QUOTED = 3
_LEAST_REPLIES_PER_STREAM = 3


def summarise_run(settings: LlmSettings, run: LoadRun, count_tokens: TokenCounter | None) -> Result:
    fill_in_counts([exchange for exchange in run.exchanges if exchange.ok], count_tokens)
    measured = [exchange for exchange in run.exchanges if exchange.measured]
    replies = [exchange for exchange in measured if exchange.ok]
    ignored = _ignored_settings(settings, run, replies)
    params = {name: value for name, value in _params(settings, run).items() if name not in ignored}
    result = Result(
        name=settings.name,
        params=params,
        description=_description(params),
        method=Method(stopped_by=run.stopped_by, warmup_requests=len(run.exchanges) - len(measured)),
        environment=current_environment(),
    )
    if not replies:
        lost = measured or [exchange for exchange in run.exchanges if not exchange.ok]
        result.metrics = figures.request_counts(lost)
        warmed_up = any(exchange.ok for exchange in run.exchanges)
        verdict = "no measured request succeeded" if warmed_up else "every request failed"
        causes = _causes(lost, settings.address)
        result.error = f"{verdict}: {causes}" if causes else "interrupted before a measured request ended"
        return result
    window = None if _mostly_failed(run) else figures.window_of(run.exchanges, _set_duration_s(run, replies))
    result.samples = figures.time_samples(replies)
    result.metrics = {
        **figures.request_time_metrics(result.samples),
        **(figures.rate_metrics(run.exchanges, window, settings.targets_ms) if window else {}),
        **figures.request_counts(measured),
        **figures.token_counts(replies),
        **figures.client_metrics(run.watch),
    }
    result.method.token_source = " and ".join(sorted({reply.token_source for reply in replies}))
    result.method.timed_from = "scheduled send" if run.load.qps else "send"
    result.warnings = [*_on_losses(settings, run), *run.engine.notices]
    if ignored:
        message = f"the server does not apply {' or '.join(ignored)}, so these are the figures of a run without"
        result.warnings.append(Notice("ignored_settings", f"{message}, and are recorded as such"))
    withheld = distorted_metrics(replies, run.watch, result.metrics, settings.targets_ms)
    result.warnings += find_notices(settings, replies, result.metrics, withheld)
    result.metrics = {name: value for name, value in result.metrics.items() if name not in withheld}
    result.method.withheld = withheld or None
    return result


def _set_duration_s(run: LoadRun, replies: Sequence[Exchange]) -> float | None:
    """The window's length, where the last request does not give it. The wait for a server that is gone is left out."""
    if run.stopped_by == "failures":
        start_s = next(exchange.due_s for exchange in run.exchanges if exchange.measured)
        return max(reply.ended_s or start_s for reply in replies) - start_s
    return run.load.duration_s if run.stopped_by == "duration" else None


def _ignored_settings(settings: LlmSettings, run: LoadRun, replies: Sequence[Exchange]) -> list[str]:
    """Those that this kind of server is known to ignore, and `ignore_eos` if the replies show that it was."""
    given = without_nulls(settings.generation.sampling() | settings.generation.extra_body)
    ignored = set(run.engine.ignored)
    has_other_stops = any(name.startswith("stop") for name in given)
    if not has_other_stops and any(reply.stopped_by_itself and _is_short(reply) for reply in replies):
        ignored.add("ignore_eos")
    return [name for name in given if name in ignored]


def _is_short(reply: Exchange) -> bool:
    return reply.token_source == "server" and (reply.output_tokens or 0) < reply.asked_tokens


def _mostly_failed(run: LoadRun) -> bool:
    """Streams that fail at once use up their requests in a moment, and a few replies show no rate."""
    if run.load.qps:
        return False
    measured = [exchange for exchange in run.exchanges if exchange.measured]
    counts_refusals = run.stopped_by == "failures"  # otherwise the streams waited, and sent others in their place
    failed = sum(bool(exchange.failure) and (counts_refusals or not exchange.was_refused) for exchange in measured)
    succeeded = sum(exchange.ok for exchange in measured)
    return succeeded < min(failed, _LEAST_REPLIES_PER_STREAM * (run.load.concurrency or 1))


def _on_losses(settings: LlmSettings, run: LoadRun) -> list[Notice]:
    notices = []
    for measured, kind in ((True, "requests"), (False, "warmup requests")):
        exchanges = [exchange for exchange in run.exchanges if exchange.measured == measured]
        if failed := sum(exchange.failure is not None for exchange in exchanges):
            causes = _causes(exchanges, settings.address)
            message = f"{failed:,} of {len(exchanges):,} {kind} failed, and add to no time or rate: {causes}"
            notices.append(Notice("failed_requests", message))
    if _mostly_failed(run):
        notices.append(Notice("no_throughput", "most requests failed, so the load was not held and there is no rate"))
    elif not run.load.qps and any(exchange.was_refused for exchange in run.exchanges):
        message = (
            "the server was too busy for some requests, and their streams waited before sending others, so these "
            "figures are of the load that it let in; lower --concurrency, or raise the server's limit"
        )
        notices.append(Notice("refused", message))
    if run.stopped_by == "failures":
        notices.append(Notice("gave_up", "the run stopped early, as requests kept failing; see the server's log"))
    if run.stopped_by == "interrupt":
        notices.append(
            Notice("interrupted", "times are those of the requests that had ended, and so lean to fast ones")
        )
    return notices


def _causes(exchanges: Sequence[Exchange], address: ServerAddress) -> str:
    """The commonest causes, each with the first message that came with it."""
    failures = [exchange.failure for exchange in exchanges if exchange.failure]
    messages = {failure.cause: failure.message for failure in reversed(failures)}
    commonest = Counter(failure.cause for failure in failures).most_common(_CAUSES_QUOTED)
    return "; ".join(f"{address.redact(messages[cause])} ({cause}: {count:,})" for cause, count in commonest)


def _params(settings: LlmSettings, run: LoadRun) -> Params:
    load = {name: value for name, value in dataclasses.asdict(run.load).items() if value and name != "timeout_s"}
    if not run.load.qps:
        load.pop("arrivals")
    if run.load.arrivals != "poisson":
        load.pop("seed", None)
    extra_body = settings.generation.extra_body
    return without_nulls(
        {
            "engine": settings.address.engine,
            "protocol": run.engine.protocol,
            "model": _without_folders(run.engine.model),
            **load,
            **settings.prompts.params(),
            **settings.generation.sampling(),
            "extra_body": digest(extra_body) if extra_body else None,
            **{f"max_{name}": limit_ms for name, limit_ms in settings.targets_ms.items()},
        }
    )


def _without_folders(model: str) -> str:
    """Servers name a local model by its path, which is cut to its last part. "org/model" stays whole."""
    path = PureWindowsPath(model)  # it reads both kinds of slash
    return path.name if path.root or model.startswith((".", "~")) else model


def _description(params: Params) -> str:
    concurrency, length = params.get("concurrency"), params["output_tokens"]
    if "qps" in params:
        load = f"{params['qps']:g} requests/s ({params['arrivals']})"
        load += f", at most {concurrency} at once" if concurrency else ""
    else:
        load = counted(concurrency if isinstance(concurrency, int) else 1, "stream")
    lengths = f"up to {counted(length, 'token')}" if isinstance(length, int) else "lengths from the dataset"
    return f"{params['model']}, {params['engine']} {params['protocol']}, {load}, {lengths}"
