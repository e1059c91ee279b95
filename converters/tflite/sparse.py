"""Sparse weights. Each level of the format is one axis, or one axis of a block, dense or compressed."""

from typing import Any

import numpy as np

import tflite

_INDEX_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


def _indices(kind: int, union: Any) -> np.ndarray:
    table = _INDEX_VECTORS[kind]()
    table.Init(union.Bytes, union.Pos)
    return table.ValuesAsNumpy().astype(np.int64)


def densify(values: np.ndarray, shape: list[int], sparsity: Any, file_size: int) -> np.ndarray:
    """The array whose stored elements are `values`, with zeros elsewhere."""
    rank, order = len(shape), sparsity.TraversalOrderAsNumpy().tolist()
    blocked_axes = [sparsity.BlockMap(index) for index in range(sparsity.BlockMapLength())]
    if sorted(order) != list(range(rank + len(blocked_axes))) or sparsity.DimMetadataLength() != len(order):
        raise ValueError(f"a sparse tensor of shape {shape} has the traversal order {order}")
    levels = [sparsity.DimMetadata(index) for index in range(len(order))]
    dense = np.zeros(shape, values.dtype)

    # The extent of each axis, then of each block axis, and the elements that one step along it skips.
    extents, steps = [*shape], [stride // dense.itemsize for stride in dense.strides]
    for block, axis in enumerate(blocked_axes):
        size = levels[order.index(rank + block)].DenseSize()
        if size < 1 or extents[axis] % size:
            raise ValueError(f"a sparse tensor of shape {shape} has blocks of {size} along axis {axis}")
        extents.append(size)
        steps.append(steps[axis])
        extents[axis] //= size
        steps[axis] *= size

    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels):
        if level.Format() == tflite.DimensionType.DENSE:
            # Each position needs an element or a segment, so at least a byte of the file.
            if positions.size * extents[axis] > file_size:
                raise ValueError(f"a sparse tensor of shape {shape} has too few elements")
            positions = (positions[:, None] + np.arange(extents[axis]) * steps[axis]).ravel()
        else:
            counts = np.diff(_indices(level.ArraySegmentsType(), level.ArraySegments()))
            indices = _indices(level.ArrayIndicesType(), level.ArrayIndices())
            if counts.sum() != indices.size or ((indices < 0) | (indices >= extents[axis])).any():
                raise ValueError(f"a sparse tensor of shape {shape} has indices that do not fit it")
            positions = np.repeat(positions, counts) + indices * steps[axis]
    if positions.size != values.size:
        raise ValueError(f"a sparse tensor has {values.size} elements for {positions.size} places")
    dense.ravel()[positions] = values
    return dense
