"""The loop over one table's bags, compiled for each Variant.

A routine takes the addresses of a job and a span, and adds its faults to the span's status. It reads nothing
outside the job's tensors, whatever they hold.
"""

import contextlib

from llvmlite import ir

from kbench.embeddings.cpu import flow
from kbench.embeddings.cpu.flow import Word, WordVariable
from kbench.embeddings.cpu.pooling import Pooling
from kbench.embeddings.cpu.records import JOB, PLAN, SPAN, Variant
from kbench.embeddings.cpu.rows import Rows
from kbench.embeddings.cpu.subnormals import subnormals_kept
from kbench.embeddings.cpu.target import Target
from kbench.embeddings.cpu.vectors import F32
from kbench.embeddings.formats import OUTPUT_BYTES
from kbench.embeddings.plan import BAD_OFFSETS


def build_routine(variant: Variant, target: Target) -> flow.Function:
    function = flow.Function(target, arguments=2)
    builder, (job, span) = function.builder, function.arguments
    emit = _pool_bags if variant.is_pooled else _copy_rows
    with subnormals_kept(builder) if variant.reads_subnormals else contextlib.nullcontext():
        emit(builder, variant, target, job, span)
    builder.ret(span.field(SPAN, "status").value)
    return function


def _copy_rows(builder: ir.IRBuilder, variant: Variant, target: Target, job: Word, span: Word) -> None:
    first, end = span.field(SPAN, "first_bag"), span.field(SPAN, "end_bag")
    pooling = Pooling(builder, variant, target.registers(), Rows(builder, variant, job, span, first, end))
    outputs = _Outputs(builder, variant, job, span)
    with flow.count(builder, first, end) as position:
        (pooling.copy_one if variant.output_dtype == "int8" else pooling.pool_one)(position, outputs.take())


def _pool_bags(builder: ir.IRBuilder, variant: Variant, target: Target, job: Word, span: Word) -> None:
    first_bag, end_bag = span.field(SPAN, "first_bag"), span.field(SPAN, "end_bag")
    offsets, index_count = job.field(JOB, "offsets"), job.field(JOB, "index_count")
    first = offsets.read(variant.offset_bytes, first_bag).at_least(0).at_most(index_count)
    end = offsets.read(variant.offset_bytes, end_bag).at_least(first).at_most(index_count)
    pooling = Pooling(builder, variant, target.registers(), Rows(builder, variant, job, span, first, end))
    outputs, bag_end = _Outputs(builder, variant, job, span), WordVariable(builder, first)
    # Each end is read a bag early, so that it is at hand when a ragged bag's branch has been mispredicted.
    next_end = WordVariable(builder, offsets.read(variant.offset_bytes, (first_bag + 1).at_most(end_bag)))
    with flow.count(builder, first_bag, end_bag) as bag:
        start, given = bag_end.get(), next_end.get()
        next_end.set(offsets.read(variant.offset_bytes, (bag + 2).at_most(end_bag)))
        bag_end.set(given)
        with builder.if_then((given - start).is_outside(end - start + 1), likely=False):
            bag_end.set(given.at_least(start).at_most(end))
            span.set_field(SPAN, "status", span.field(SPAN, "status") | BAD_OFFSETS)
        stop, output = bag_end.get(), outputs.take()
        with builder.if_else(stop.equals(start + 1)) as (single, several):
            with single:
                pooling.pool_one(start, output)
            with several:
                length = builder.sitofp((stop - start).at_least(1).value, F32)
                pooling.pool(start, stop, output, builder.fdiv(F32(1), length) if variant.pooling == "mean" else F32(1))


class _Outputs:
    """The address of each bag's output in turn."""

    def __init__(self, builder: ir.IRBuilder, variant: Variant, job: Word, span: Word) -> None:
        self._row_bytes = job.field(JOB, "plan").field(PLAN, "output_columns") * OUTPUT_BYTES[variant.output_dtype]
        self._next = WordVariable(builder, span.field(SPAN, "output"))

    def take(self) -> Word:
        output = self._next.get()
        self._next.set(output + self._row_bytes)
        return output
