"""Joins a CPU's kernels into one OpenCL program, with the entry points that launch them.

A launch reads a table of 64-bit words. Each kernel has a row there: its function's number, its
tile count, and for each operand a region of memory and a byte offset into it. The last row of a
loop also has its number of turns, and the words back to its first row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_exec.ir.sizes import Symbol
from onnx_exec.kernels.opencl.cpu.instructions import attributes
from onnx_exec.kernels.opencl.functions import memory_type
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target

# The table starts with the values of the symbolic sizes. A row starts with these fields.
ROW_FUNCTION, ROW_TILES, ROW_LENGTH, ROW_TURNS, ROW_BACK, ROW_OPERANDS = range(6)

# An entry point only calls a function that stays apart from it. PoCL compiles the entry point without
# further instruction sets, and 4 to 6 inline a step with very wide vectors into its caller.
_ENTRY = "kernel __attribute__((reqd_work_group_size(1, 1, 1), intel_vec_len_hint(1)))"
_APART = "TARGETED __attribute__((noinline))"
_PLAIN_LOOPS = """// Intel's loop vectoriser can store beyond a loop's last turn.
#if defined(__clang__) && !defined(POCL_DEVICE_ADDRESS_BITS)
#define for _Pragma("clang loop vectorize(disable)") for
#endif"""


@dataclass
class Program:
    source: str
    # For each kernel, the number of its function.
    functions: list[int]


def pointer_types(kernel: Kernel) -> list[str]:
    return [f"global {'' if o.written else 'const '}{memory_type(o.buffer.dtype)} *" for o in kernel.operands]


def _definition(kernel: Kernel, symbols: Sequence[Symbol]) -> str:
    """A function's text after its name. `previous` is the tile that this work-group did last, or -1."""
    pointers = "".join(f",\n        {kind}restrict p{n}" for n, kind in enumerate(pointer_types(kernel)))
    sizes = "".join(
        f"    const int {s.name} = table[{n}];\n" for n, s in enumerate(symbols) if s in kernel.symbols
    )
    return (
        "(const int tile, const int previous, const int turn, global const long *table, global int *fault,\n"
        f"        global char *restrict scratch, local char *shared{pointers}) {{\n{sizes}{kernel.body}\n}}"
    )


def _step_entry(number: int, kernel: Kernel) -> str:
    """One launch for one kernel. Its operands' regions are arguments."""
    types = pointer_types(kernel)
    regions, arguments = (
        "".join(f", {kind}r{n}" for n in range(len(types))) for kind in ("global char *", "")
    )
    pointers = "".join(
        f",\n            ({t})(r{n} + row[{ROW_OPERANDS + 2 * n + 1}])" for n, t in enumerate(types)
    )
    return f"""{_APART} void work{number}(const int me, const int workers, global const long *table,
        global const long *row, global int *fault, global char *scratch, local char *shared{regions}) {{
    for (int tile = me; tile < row[{ROW_TILES}]; tile += workers)
        step{number}(tile, -1, 0, table, fault, scratch, shared{pointers});
}}

{_ENTRY}
void launch{number}(global const long *table, const int first, const long scratch_bytes,
        global int *fault, global char *arena{regions}) {{
    local float16 shared[{max(-(-kernel.local_bytes // 64), 1)}];
    const int me = get_group_id(0);
    work{number}(me, get_num_groups(0), table, table + first, fault, arena + me * scratch_bytes,
        (local char *)shared{arguments});
}}"""


# Words of the array that describes one call of `run`. The addresses of the regions follow them.
CALL_TABLE, CALL_FIRST, CALL_END, CALL_COUNTERS, CALL_SCRATCH, CALL_FAULT, CALL_STOP, CALL_REGIONS = range(8)
# Each run of a kernel has a counter per worker, and one for its finished tiles. These lie in different
# cache lines, which so many consecutive runs share.
COUNTER_INTS = 16


def counter_bytes(runs: int, workers: int) -> int:
    return 4 * COUNTER_INTS * (1 + -(-runs // COUNTER_INTS) * (workers + 1))


_RUN = f"""// One launch for a run of kernels, on a CPU that shares the host's addresses. A worker takes
// its own share of the tiles first, so that a core mostly reads what it wrote, and then helps the others.
// It waits only for tiles that a running worker has taken, so any number of workers may be resident.
{_APART} void work(const ulong call_address, const int me, const int workers) {{
    global const long *call = (global const long *)call_address, *region = call + {CALL_REGIONS};
    global const long *table = (global const long *)call[{CALL_TABLE}];
    global int *fault = (global int *)(call + {CALL_FAULT});
    volatile global int *const left = (volatile global int *)call[{CALL_COUNTERS}];
    global char *scratch = (global char *)region[0] + me * call[{CALL_SCRATCH}];
    global const long *row = table + call[{CALL_FIRST}], *end = table + call[{CALL_END}];
    long runs = 0;
    for (int turn = 0; row < end; runs++) {{
        const int tiles = row[{ROW_TILES}];
        volatile global int *counters = left + COUNTER_INTS * (1 + runs / COUNTER_INTS * (workers + 1));
        counters += runs % COUNTER_INTS;
        volatile global int *finished = counters + workers * COUNTER_INTS;
        int previous = -1, done = 0;
        for (int n = 0; n < workers && *finished + done < tiles; n++) {{
            const int owner = (me + n) % workers;
            const int first = ((long)tiles * owner + workers - 1) / workers;
            const int share = ((long)tiles * (owner + 1) + workers - 1) / workers - first;
            volatile global int *taken = counters + owner * COUNTER_INTS;
            for (int next; *taken < share && (next = atomic_inc(taken)) < share; done++) {{
                // Going back and forth, a loop starts on the weights that are still in the cache.
                const int tile = first + (turn % 2 ? share - 1 - next : next);
                switch (((volatile global long *)call)[{CALL_STOP}] ? -1 : row[{ROW_FUNCTION}]) {{
CASES
                }}
                previous = tile;
            }}
        }}
        if (done) atomic_add(finished, done);
        while (*finished < tiles) PAUSE;
        atomic_add(finished, 0); // Orders the reads that follow after the wait.
        if (row[{ROW_TURNS}]) turn = (turn + 1) % row[{ROW_TURNS}];
        row += row[{ROW_TURNS}] && turn ? -row[{ROW_BACK}] : row[{ROW_LENGTH}];
    }}
    // The last worker to leave clears the counters for the next launch.
    if (atomic_inc(left) == workers - 1)
        for (long n = 0; n <= (runs + COUNTER_INTS - 1) / COUNTER_INTS * (workers + 1); n++)
            ((global int16 *)left)[n] = 0;
}}

{_ENTRY}
void run(const ulong call_address) {{
    work(call_address, get_group_id(0), get_num_groups(0));
}}"""

_RUN_MACROS = f"""#define COUNTER_INTS {COUNTER_INTS}
#define OPERAND(n) (region[row[{ROW_OPERANDS} + 2 * n]] + row[{ROW_OPERANDS + 1} + 2 * n])

#if defined(__x86_64__) && defined(POCL_DEVICE_ADDRESS_BITS)
#define PAUSE __builtin_ia32_pause()
#else
#define PAUSE
#endif"""


def _run_entry(kernels: Sequence[Kernel]) -> str:
    cases = []
    for number, kernel in enumerate(kernels):
        pointers = "".join(f", ({kind})OPERAND({n})" for n, kind in enumerate(pointer_types(kernel)))
        call = f"step{number}(tile, previous, turn, table, fault, scratch, 0{pointers})"
        cases.append(f"{' ' * 16}case {number}: {call}; break;")
    return _RUN_MACROS + "\n\n" + _RUN.replace("CASES", "\n".join(cases))


def header(target: Target) -> str:
    doubles = "\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable" if target.doubles else ""
    return (
        f"#define INLINE static inline __attribute__((always_inline{', flatten' * target.is_cpu}))" + doubles
    )


def assemble(
    kernels: Sequence[Kernel],
    notes: Sequence[str],
    symbols: Sequence[Symbol],
    target: Target,
    one_launch: bool,
) -> Program:
    """`notes` say what each kernel computes. They become comments, so they hold no text from the model."""
    numbers: dict[str, int] = {}
    functions, distinct, parts, helpers = [], list[Kernel](), [], dict[str, str]()
    qualifier = _APART if one_launch else "TARGETED INLINE"
    for kernel, note in zip(kernels, notes, strict=True):
        definition = _definition(kernel, symbols)
        if definition not in numbers:
            numbers[definition] = len(distinct)
            parts.append(f"// {note}\n{qualifier} void step{len(distinct)}{definition}")
            distinct.append(kernel)
            helpers.update(kernel.helpers)
        functions.append(numbers[definition])
    entries = [_run_entry(distinct)] if one_launch else [_step_entry(n, k) for n, k in enumerate(distinct)]
    return Program(
        "\n\n".join([header(target), _PLAIN_LOOPS, attributes(target), *helpers.values(), *parts, *entries])
        + "\n",
        functions,
    )
