"""Holds a backend's lookups and steps against the float64 references."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kbench.embeddings.inference import prepared
from kbench.embeddings.reference import find_error
from kbench.embeddings.requests import Request
from kbench.embeddings.settings import EmbeddingSettings
from kbench.embeddings.tables import Tables
from kbench.embeddings.training.bags import split_weights
from kbench.embeddings.training.optimizer import Optimizer
from kbench.embeddings.training.reference import ExpectedStep, States
from kbench.embeddings.training.rounding import RoundingTally
from kbench.embeddings.training.steps import backward_pass, with_own_weights
from kbench.families.family import CandidateError

_MOST_EXTRA_STEPS = 1000


class _RowsOfModule(Tables):
    """The rows that a module holds now, in the form that the lookup's reference reads."""

    def __init__(self, tables: Tables, weights: Sequence[torch.Tensor]) -> None:
        vars(self).update(vars(tables))
        self._weights = weights

    def rows(self, table: int) -> torch.Tensor:
        return self._weights[table].detach().view(torch.uint8)


def check_steps(
    module: Any,
    tables: Tables,
    job: EmbeddingSettings,
    optimizer: Optimizer,
    requests: Sequence[Request],
    gradient: torch.Tensor,
    tells_rounding: bool,
) -> RoundingTally:
    """Takes a step on each request with a module built from `tables`. Raises CandidateError if one is wrong.

    With `tells_rounding`, it goes on until it has seen enough fp16 rows to tell whether their rounding is stochastic.
    """
    lookup, tally = job.workload.lookup, RoundingTally()
    steps: Iterator[tuple[Request, torch.Tensor]] = zip(requests, itertools.repeat(gradient))
    if optimizer.stochastic_rounding and tells_rounding and any(spec.row_type == "fp16" for spec in tables.specs):
        extra_steps = itertools.takewhile(lambda _: not tally.is_decided, _extra_steps(requests, gradient))
        steps = itertools.chain(steps, extra_steps)
    for number, (given, step_gradient) in enumerate(steps):
        request = with_own_weights(given, job)
        weights, states = _weights_and_states(module, tables, optimizer)
        output = module(*prepared(module, request))
        if error := find_error(_RowsOfModule(tables, weights) if number else tables, lookup, request, output, number):
            raise CandidateError(f"its output is wrong: {error}")
        if not output.requires_grad:
            raise CandidateError("its output has no backward pass; give it one with torch.autograd.Function")
        own_gradient = step_gradient[: len(output)].roll(number, dims=0)
        expected = ExpectedStep(weights, states, lookup, optimizer, request, own_gradient, seed=number)
        backward_pass(module, output, own_gradient)
        after = _weights_and_states(module, tables, optimizer)
        if error := expected.find_error(*after, _weight_gradient(request, job)):
            when = f"step {number + 1}, at a learning rate of {optimizer.learning_rate:g}"
            raise CandidateError(f"its step is wrong: {error} ({when})")
        if optimizer.stochastic_rounding:
            expected.add_roundings(after[0], tally)
    if tally.is_biased:
        raise CandidateError("its step is wrong: it rounds fp16 rows with a bias, so small steps would not add up")
    return tally


def _extra_steps(requests: Sequence[Request], gradient: torch.Tensor) -> Iterator[tuple[Request, torch.Tensor]]:
    """Of any sign and of many sizes, since a step much larger or smaller than its row shows nothing of the rounding."""
    draw = random.Random(0)
    for request in itertools.islice(itertools.cycle(requests), _MOST_EXTRA_STEPS):
        yield request, gradient * draw.choice([-1, 1]) * 2 ** draw.uniform(-10, 0)


def _weights_and_states(module: Any, tables: Tables, optimizer: Optimizer) -> tuple[list[torch.Tensor], States]:
    weights = list(module.split_embedding_weights())
    if _forms(weights) != _forms(split_weights(tables)):
        raise CandidateError("split_embedding_weights() must give each table's rows, in their shape and type")
    if optimizer.name == "sgd":
        return weights, []
    states = list(module.split_optimizer_states())
    wanted = [[(optimizer.state_shape(spec), torch.float32)] for spec in tables.specs]
    if [_forms(own) for own in states] != wanted:
        raise CandidateError(
            "split_optimizer_states() must give a list for each table, of one float32 tensor; "
            f"for the first its shape is {list(wanted[0][0][0])}"
        )
    return weights, states


def _forms(tensors: Sequence[torch.Tensor]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def _weight_gradient(request: Request, job: EmbeddingSettings) -> torch.Tensor | None:
    """Of the tables for which it was asked, which come first."""
    weights = request.per_sample_weights
    if weights is None or not weights.requires_grad:
        return None
    if weights.grad is None:
        raise CandidateError("it gives per_sample_weights no gradient; --weighted-num-requires-grad 0 asks for none")
    return weights.grad[: request.table_bounds(len(job.workload.dims))[job.weight_gradient_tables]]
