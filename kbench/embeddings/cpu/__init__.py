"""The CPU kernel: machine code that is generated for each kind of table, and registered as a torch operator.

Why generate it? A lookup is fastest when a bag's running sums stay in the processor's vector registers. That takes a
loop written for one row type, one dimension and one instruction set, and there are too many combinations to write out.

Three tools do the work. LLVM is a compiler back end: it takes IR, a portable assembly language with vector types, and
produces machine code. llvmlite builds IR from Python. numba translates a subset of Python into IR. The loops here are
Python for numba; the vector arithmetic, which numba cannot express, is IR.

From a table to a running kernel:

1. Describe. kernel.py makes a `Variant` (records.py) for each table: its row type, dimension and other constants.
   target.py finds how wide the processor's vectors are, and how many registers can hold sums.
2. Emit the arithmetic. vectors.py decodes a few columns of a row into one vector of floats. tile.py joins as many
   vectors as the registers hold into a tile, with the steps `zeros`, `add_row` and `store`.
3. Write the loops. routines.py loops over bags, tiles and indices, calls those steps, and prefetches later rows.
   intrinsics.py lets numba code call hand-written IR, and read memory by address.
4. Compile. machine_code.py turns the IR into an object file, caches that on disk, and loads it. If the file is cached
   already, stages 2 and 3 are skipped and numba is never imported.
5. Run. kernel.py registers entry.py's `entry` with torch. On each call, `entry` allocates the output and starts
   `worker` on torch's threads. Each worker takes ranges of bags, and calls their table's routine. No Python runs.

When reading stage 2, remember that a function with a `builder` argument runs once, at compile time.
`builder.fadd(a, b)` adds nothing: it appends an add instruction to the kernel, and returns a handle to its result.
A Python loop or `if` in such a function decides which instructions exist, and costs nothing when the kernel runs.

To add a row type, declare it in ../formats.py and decode it in `vectors.Decoder`. Any edit to this folder invalidates
the cached code.
"""
