"""Operators that reshape, cut, join, pad and index. Shapes and bounds may be computed at run time."""

import numpy as np

import tflite
from onnx_exec.converters.builder import BEFORE_START, PAST_END, Builder
from onnx_exec.converters.tflite.operation import Operation, dequantize, translates
from onnx_exec.ir.graph import Value


@translates("DENSIFY", moves=True)
def densify(build: Builder, op: Operation) -> Value:
    """The reader has already made the weights dense."""
    return op.stored(0)


@translates("RESHAPE", moves=True)
def reshape(build: Builder, op: Operation) -> Value:
    if op.has(1) and op.rank(1) == 1 and op.tensor(1).dtype.kind == "i":
        return build.reshape(op.stored(0), op.sizes(1))
    shape = op.option("NewShape", [])
    # Old converters write a scalar's shape as [0].
    return build.reshape(op.stored(0), [] if shape == [0] else shape)


@translates("SQUEEZE", moves=True)
def squeeze(build: Builder, op: Operation) -> Value:
    return build("Squeeze", op.stored(0), op.option("SqueezeDims") or None)


@translates("EXPAND_DIMS", moves=True)
def expand_dims(build: Builder, op: Operation) -> Value:
    return build("Unsqueeze", op.stored(0), op.sizes(1))


@translates("TRANSPOSE", moves=True)
def transpose(build: Builder, op: Operation) -> Value:
    perm = op.constant(1)
    return build.transpose(op.stored(0), [axis + len(perm) if axis < 0 else axis for axis in perm])


@translates("TILE", "BROADCAST_TO", moves=True)
def repeat(build: Builder, op: Operation) -> Value:
    return build("Tile" if op.name == "TILE" else "Expand", op.stored(0), op.sizes(1))


@translates("REVERSE_V2", moves=True)
def reverse(build: Builder, op: Operation) -> Value:
    return build.flip(op.stored(0), op.constant(1))


@translates("SHAPE", moves=True)
def shape_of(build: Builder, op: Operation) -> Value:
    return build.cast(build("Shape", op.stored(0)), op.outputs[0].dtype)


@translates("RANK", moves=True)
def rank_of(build: Builder, op: Operation) -> Value:
    return build.cast(build("Size", build("Shape", op.stored(0))), op.outputs[0].dtype)


@translates("BROADCAST_ARGS", moves=True)
def broadcast_args(build: Builder, op: Operation) -> Value:
    both = build("Expand", build("Expand", np.float32(0), op.sizes(0)), op.sizes(1))
    return build.cast(build("Shape", both), op.outputs[0].dtype)


@translates("FILL", moves=True)
def fill(build: Builder, op: Operation) -> Value:
    return build("Expand", op.stored(1), op.sizes(0))


@translates("ZEROS_LIKE")
def zeros_like(build: Builder, op: Operation) -> Value:
    return build("Expand", op.scalar(0), build("Shape", op.stored(0)))


@translates("RANGE")
def arange(build: Builder, op: Operation) -> Value:
    return build("Range", *op.all_real())


@translates("CONCATENATION", activates=True)
def concatenation(build: Builder, op: Operation) -> Value:
    return build("Concat", *op.all_real(), axis=op.option("Axis"))


@translates("PACK", moves=True)
def pack(build: Builder, op: Operation) -> Value:
    axis = op.option("Axis")
    return build("Concat", *(build("Unsqueeze", x, [axis]) for x in op.all_stored()), axis=axis)


@translates("UNPACK", moves=True)
def unpack(build: Builder, op: Operation) -> list[Value]:
    return [build("Gather", op.stored(0), index, axis=op.option("Axis")) for index in range(len(op.outputs))]


@translates("SPLIT", moves=True)
def split(build: Builder, op: Operation) -> list[Value]:
    count = len(op.outputs)
    return build.node("Split", [op.stored(1)], count, axis=op.constant(0)[0], num_outputs=count)


@translates("SPLIT_V", moves=True)
def split_by_sizes(build: Builder, op: Operation) -> list[Value]:
    """One of the sizes may be -1, for whatever remains."""
    x, sizes, axis = op.stored(0), op.sizes(1), op.constant(2)[0]
    if sizes.const is None or -1 in sizes.const:
        others = build("Add", build("ReduceSum", sizes), 1)
        rest = build("Sub", build("Gather", build("Shape", x), [axis]), others)
        sizes = build("Where", build("Less", sizes, 0), rest, sizes)
    return build.node("Split", [x, sizes], len(op.outputs), axis=axis)


@translates("SLICE", moves=True)
def slice_by_size(build: Builder, op: Operation) -> Value:
    starts, sizes = op.sizes(1), op.sizes(2)
    ends = build("Where", build("Less", sizes, 0), PAST_END, build("Add", starts, sizes))
    return build("Slice", op.stored(0), starts, ends)


@translates("STRIDED_SLICE", moves=True)
def strided_slice(build: Builder, op: Operation) -> Value:
    """NumPy's indexing: each entry is a range, a single index, a new axis or the ellipsis."""
    steps = np.array(op.constant(3), np.int64)

    def mask(name: str) -> np.ndarray:
        return np.array([op.option(name + "Mask") >> entry & 1 for entry in range(steps.size)], bool)

    ellipsis = mask("Ellipsis")
    new = mask("NewAxis") & ~ellipsis
    single = mask("ShrinkAxis") & ~ellipsis & ~new
    # Entries after the ellipsis count their axes from the end.
    axes = np.arange(steps.size) - steps.size * ellipsis.cumsum()
    x = build("Unsqueeze", op.stored(0), axes[new]) if new.any() else op.stored(0)

    starts, ends, steps = op.sizes(1), op.sizes(2), np.where(single, 1, steps)
    if op.option("Offset"):
        ends = build("Add", starts, ends)
    starts = build("Where", mask("Begin"), np.where(steps > 0, 0, -1), starts)
    ends = build("Where", mask("End"), np.where(steps > 0, PAST_END, BEFORE_START), ends)
    if single.any():
        following = build("Where", build("Equal", starts, -1), PAST_END, build("Add", starts, 1))
        ends = build("Where", single, following, ends)
    cut = np.flatnonzero(~ellipsis & ~new)
    if cut.size:
        x = build("Slice", x, build("Gather", starts, cut), build("Gather", ends, cut), axes[cut], steps[cut])
    return build("Squeeze", x, axes[single]) if single.any() else x


def _pads(build: Builder, op: Operation, index: int) -> Value:
    """ONNX lists all the leading pads first, where TFLite has a pair for each axis."""
    return build.reshape(build.transpose(op.indices(index), [1, 0]), [-1])


@translates("PAD", "PADV2")
def pad(build: Builder, op: Operation) -> Value:
    value = build.reshape(op.real(2), []) if op.has(2) else None
    return build("Pad", op.real(0), _pads(build, op, 1), value)


@translates("MIRROR_PAD", moves=True)
def mirror_pad(build: Builder, op: Operation) -> Value:
    if op.option("Mode") == tflite.MirrorPadMode.REFLECT:
        return build("Pad", op.stored(0), _pads(build, op, 1), mode="reflect")
    pads = op.constant(1)
    return build.pad_symmetric(op.stored(0), pads[0::2], pads[1::2])


@translates("SPACE_TO_BATCH_ND")
def space_to_batch(build: Builder, op: Operation) -> Value:
    block = op.constant(1)
    spatial = range(1, len(block) + 1)
    x = build("Pad", op.real(0), _pads(build, op, 2), None, spatial)
    # One axis at a time, innermost first, so that its offset in the block varies fastest.
    for axis in reversed(spatial):
        parts = [build("Shape", x, end=axis), [-1, block[axis - 1]], build("Shape", x, start=axis + 1)]
        x = build.reshape(x, build("Concat", *parts, axis=0))
        x = build.transpose(x, [axis + 1, *range(axis + 1), *range(axis + 2, op.rank(0) + 1)])
        x = build.reshape(x, build("Concat", [-1], build("Shape", x, start=2), axis=0))
    return x


@translates("BATCH_TO_SPACE_ND", moves=True)
def batch_to_space(build: Builder, op: Operation) -> Value:
    x, block = op.stored(0), op.constant(1)
    spatial = range(1, len(block) + 1)
    for axis in spatial:
        x = build.reshape(x, build("Concat", [block[axis - 1], -1], build("Shape", x, start=1), axis=0))
        x = build.transpose(x, [*range(1, axis + 2), 0, *range(axis + 2, op.rank(0) + 1)])
        parts = [build("Shape", x, end=axis), [-1], build("Shape", x, start=axis + 2)]
        x = build.reshape(x, build("Concat", *parts, axis=0))
    return build("Pad", x, build("Neg", _pads(build, op, 2)), None, spatial)


@translates("GATHER", moves=True)
def gather(build: Builder, op: Operation) -> Value:
    x, axis, batch = op.stored(0), op.option("Axis"), op.option("BatchDims")
    if batch == 0:
        return build("Gather", x, op.indices(1), axis=axis)
    rank, index_rank = op.rank(0), op.rank(1)
    axis, batch = range(rank)[axis], range(index_rank + 1)[batch + index_rank if batch < 0 else batch]
    # GatherND indexes the axis that follows the batch axes, so move `axis` there and its result back.
    x = build.transpose(x, [*range(batch), axis, *range(batch, axis), *range(axis + 1, rank)])
    y = build("GatherND", x, build("Unsqueeze", op.indices(1), [-1]), batch_dims=batch)
    passed, y_rank = index_rank + axis - batch, index_rank + rank - batch - 1
    perm = [*range(batch), *range(index_rank, passed), *range(batch, index_rank), *range(passed, y_rank)]
    return build.transpose(y, perm)


@translates("EMBEDDING_LOOKUP")
def embedding_lookup(build: Builder, op: Operation) -> Value:
    """Only the chosen rows of a quantised table are dequantised."""
    table, rows = op.tensor(1), op.indices(0)
    x, quantization = build("Gather", op.stored(1), rows), table.quantization
    if quantization is None or quantization.scale.ndim == 0 or quantization.axis != 0:
        return dequantize(build, x, table)
    scale, zero_point = (
        build("Gather", each, rows) for each in (quantization.scale, quantization.zero_point)
    )
    return build("DequantizeLinear", x, scale, zero_point, axis=0)


@translates("GATHER_ND", moves=True)
def gather_nd(build: Builder, op: Operation) -> Value:
    return build("GatherND", op.stored(0), op.indices(1))


@translates("SCATTER_ND", moves=True)
def scatter_nd(build: Builder, op: Operation) -> Value:
    zeros = build("Expand", np.zeros((), op.tensor(1).dtype), op.sizes(2))
    return build("ScatterND", zeros, op.indices(0), op.stored(1), reduction="add")


@translates("DYNAMIC_UPDATE_SLICE", moves=True)
def dynamic_update_slice(build: Builder, op: Operation) -> Value:
    """Pads the update, and a mask of it, to the operand's shape. The start is clamped so that it fits."""
    x, update = op.stored(0), op.stored(1)
    size = build("Shape", update)
    room = build("Sub", build("Shape", x), size)
    before = build("Min", build("Max", op.sizes(2), 0), room)
    pads = build("Concat", before, build("Sub", room, before), axis=0)
    inside = build.cast(build("Pad", build("Expand", np.int32(1), size), pads), bool)
    return build("Where", inside, build("Pad", update, pads), x)


@translates("ONE_HOT", moves=True)
def one_hot(build: Builder, op: Operation) -> Value:
    """A negative index marks nothing, unlike in ONNX's OneHot."""
    rank = op.rank(0) + 1
    axis = range(rank)[op.option("Axis")]
    classes = build("Range", 0, build.reshape(op.indices(1), []), 1)
    classes = build.reshape(classes, [-1] + [1] * (rank - 1 - axis))
    is_hot = build("Equal", build("Unsqueeze", op.indices(0), [axis]), classes)
    return build("Where", is_hot, op.stored(2), op.stored(3))


@translates("WHERE", moves=True)
def where(build: Builder, op: Operation) -> Value:
    return build.transpose(build("NonZero", op.stored(0)), [1, 0])
