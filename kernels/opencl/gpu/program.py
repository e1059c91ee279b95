"""Joins a GPU's kernels into one program.

A kernel gets a launch of its own, or is `chained`: one launch of `run` then takes a whole run of
kernels. Its work-groups draw tickets from a counter, one for each tile. A tile reads its weights,
and then waits until a number of tiles has finished, all of which have lower tickets than its own.
A group works through its tickets in order, so the lowest unfinished tile can always go on, however
few groups are resident.

Every other launch of a single kernel takes its tiles `backwards`, to start on what is still in the cache.
"""

import re
from collections.abc import Sequence
from importlib.resources import files

from onnx_exec.ir.sizes import Symbol
from onnx_exec.kernels.opencl.gpu.printer import WAIT
from onnx_exec.kernels.opencl.program import ROW_OPERANDS, Program, header, pointer_types
from onnx_exec.kernels.opencl.steps import Kernel
from onnx_exec.kernels.opencl.target import Target

# A chain's words are the symbols' values, then a link for each kernel. A link starts with these
# fields, and goes on with its operands: one more than a region's number, above a byte offset.
LINK_FUNCTION, LINK_FIRST, LINK_END, LINK_NEEDED, LINK_LENGTH, LINK_OPERANDS = range(6)
REGION_SHIFT = 48
# What `run` has room for, in local memory and among its arguments.
CHAIN_WORDS, MAX_REGIONS = 1536, 64
CHAIN_BYTES = 8 * CHAIN_WORDS + 1024
# The counters of tickets, finished tiles and groups that have left lie this many ints apart.
COUNTER_INTS = 64

_TURN = f"""typedef struct {{
    global int *counters;
    // The finished tiles that this one needs, those that the group knows of, and its next ticket.
    int needed, seen, next;
}} Turn;

// Returns 0, in a way that keeps the compiler from reading through a pointer any earlier.
INLINE long await_inputs(Turn *turn) {{
    if (get_local_id(0) == 0 && turn->seen < turn->needed)
        while (acquire(turn->counters + {COUNTER_INTS}) < turn->needed) {{}}
    turn->seen = turn->needed;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == get_local_size(0) - 1) turn->next = atomic_inc(turn->counters);
    return opaque_zero();
}}"""

_RUN = f"""kernel __attribute__((reqd_work_group_size({{threads}}, 1, 1)))
void run(global const long *chain, const int words, const int tickets, global int *counters,
        global int *fault{{regions}}) {{{{
    {{shared}}
    local long table[{CHAIN_WORDS}];
    local int drawn;
    const int thread = get_local_id(0);
    RESIDENT(1);
    if (thread == {{threads}} - 1) drawn = atomic_inc(counters);
    for (int n = thread; n < words; n += {{threads}}) {{{{
        const long word = chain[n], region = word >> {REGION_SHIFT};
        table[n] = (word & (1L << {REGION_SHIFT}) - 1) + ({{addresses}}0);
    }}}}
    barrier(CLK_LOCAL_MEM_FENCE);
    Turn turn = {{{{counters}}}};
    local const long *link = table + {{symbols}};
    for (int ticket = drawn; ticket < tickets; ticket = drawn) {{{{
        while (ticket >= (int)link[{LINK_END}]) link += (int)link[{LINK_LENGTH}];
        const int tile = ticket - (int)link[{LINK_FIRST}];
        turn.needed = link[{LINK_NEEDED}];
        switch ((int)link[{LINK_FUNCTION}]) {{{{
{{cases}}
        }}}}
        if (thread == {{threads}} - 1) drawn = turn.next;
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (thread == 0) release(counters + {COUNTER_INTS}, 1);
    }}}}
    // The last group to leave clears the counters for the next launch.
    if (thread == 0) {{{{
        FENCE;
        if (atomic_inc(counters + 2 * {COUNTER_INTS}) == get_num_groups(0) - 1)
            counters[0] = counters[{COUNTER_INTS}] = counters[2 * {COUNTER_INTS}] = 0;
    }}}}
}}}}"""


def _definition(kernel: Kernel, symbols: Sequence[Symbol]) -> str:
    """A function's text after its name."""
    sizes = "".join(f", const int {symbol.name}" for symbol in symbols)
    pointers = "".join(f",\n        {kind}restrict p{n}" for n, kind in enumerate(pointer_types(kernel)))
    body, turn = kernel.body, ", const int backwards"
    if kernel.chained:
        inputs = (n for n, operand in enumerate(kernel.operands) if operand.buffer.contents is None)
        wait = "const long ready = await_inputs(turn);" + "".join(f" p{n} += ready;" for n in inputs)
        body, turn = body.replace(WAIT, wait), ", Turn *turn"
    return f"(const int tile, global int *fault, local char *shared{turn}{sizes}{pointers}) {{\n{body}\n}}"


def _shared(nbytes: int, target: Target) -> str:
    vectors = max(-(-nbytes // 64), 1)
    if "mma" not in target.features:
        return f"local float16 memory[{vectors}];\n    local char *shared = (local char *)memory;"
    return (
        f"local float16 memory[SHARED_BYTES({64 * vectors}) / 64] __attribute__((aligned(1024)));\n"
        "    local char *shared = (local char *)memory + SHARED_START;"
    )


def _own_entry(number: int, kernel: Kernel, symbols: int, target: Target) -> str:
    types = pointer_types(kernel)
    regions = "".join(f", global char *r{n}" for n in range(len(types)))
    sizes = "".join(f", table[{n}]" for n in range(symbols))
    pointers = "".join(
        f",\n            ({kind})(r{n} + table[first + {ROW_OPERANDS + 2 * n + 1}])"
        for n, kind in enumerate(types)
    )
    resident = f"RESIDENT({kernel.resident});\n    " if kernel.resident and "mma" in target.features else ""
    return f"""kernel __attribute__((reqd_work_group_size({kernel.threads or target.threads}, 1, 1)))
void launch{number}(global const long *restrict table, const int first, const int backwards,
        global int *fault{regions}) {{
    {resident}{_shared(kernel.local_bytes, target)}
    const int tile = backwards ? get_num_groups(0) - 1 - get_group_id(0) : get_group_id(0);
    step{number}(tile, fault, shared, backwards{sizes}{pointers});
}}"""


def _run_entry(kernels: dict[int, Kernel], symbols: int, regions: int, target: Target) -> str:
    cases, sizes = [], "".join(f", table[{n}]" for n in range(symbols))
    for number, kernel in kernels.items():
        pointers = "".join(
            f", ({kind})link[{LINK_OPERANDS + n}]" for n, kind in enumerate(pointer_types(kernel))
        )
        cases.append(
            f"        case {number}: step{number}(tile, fault, shared, &turn{sizes}{pointers}); break;"
        )
    return _RUN.format(
        threads=target.threads,
        regions="".join(f", global char *r{n}" for n in range(regions)),
        addresses="".join(f"region == {n + 1} ? (long)r{n} : " for n in range(regions)),
        shared=_shared(max(kernel.local_bytes for kernel in kernels.values()), target),
        symbols=symbols,
        cases="\n".join(cases),
    )


def assemble(
    kernels: Sequence[Kernel], notes: Sequence[str], symbols: Sequence[Symbol], regions: int, target: Target
) -> Program:
    definitions = [_definition(kernel, symbols) for kernel in kernels]
    numbers = {definition: n for n, definition in enumerate(dict.fromkeys(definitions))}
    functions = [numbers[definition] for definition in definitions]
    distinct = {number: functions.index(number) for number in numbers.values()}
    chained = {number: kernels[n] for number, n in distinct.items() if kernels[n].chained}
    parts = [header(target), '#define UNROLL _Pragma("unroll")']
    if "mma" in target.features:
        parts.append(
            (files(__package__) / ("emulated.cl" if "emulated" in target.features else "ptx.cl")).read_text()
        )
    parts += [_TURN] if chained else []
    parts += {name: text for kernel in kernels for name, text in kernel.helpers.items()}.values()
    for number, n in distinct.items():
        parts.append(f"// {notes[n]}\nINLINE void step{number}{definitions[n]}")
        if number not in chained:
            parts.append(_own_entry(number, kernels[n], len(symbols), target))
    parts += [_run_entry(chained, len(symbols), regions, target)] if chained else []
    return Program("\n\n".join(parts) + "\n", functions)


def finish_ptx(ptx: str) -> str:
    """Add what OpenCL C cannot say: the groups that are to share a unit, and Hopper's own instructions."""
    start, *entries = ptx.split(".entry ")
    for n, entry in enumerate(entries):
        if resident := re.search(r"// resident: (\d+)", entry):
            entries[n] = entry.replace("\n{", f"\n.minnctapersm {resident[1]}\n{{", 1)
    if "// hopper: " in ptx:
        start = re.sub(r"\.target sm_90\b", ".target sm_90a", start)
    return ".entry ".join([start, *entries]).replace("// hopper: ", "")
