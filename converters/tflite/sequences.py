"""Recurrent layers and spectra, as audio and text models use them."""

import numpy as np

from onnx_exec.converters.builder import Builder
from onnx_exec.converters.tflite.operation import Operation, translates
from onnx_exec.ir.graph import Value

# Where each kind of LSTM parameter starts among the inputs. Gates come as input, forget, cell, output.
_WEIGHTS, _RECURRENT, _BIAS, _NORM = 1, 5, 12, 20
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}
_PROJECTION, _PROJECTION_BIAS = 16, 17


@translates("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(build: Builder, op: Operation) -> Value:
    """A Scan, since ONNX's LSTM has no clip on the cell and no projection. The state starts at zero."""
    if op.option("DiagonalRecurrentTensors") or any(op.has(_NORM + gate) for gate in range(4)):
        raise op.unsupported("layer normalisation or diagonal recurrent weights")
    # Without an input gate, the forget gate does its work too.
    gates = [gate for gate in range(4) if op.has(_WEIGHTS + gate)]
    weights, recurrent = (
        build("Concat", *(op.real(first + gate, [1, 0]) for gate in gates), axis=1)
        for first in (_WEIGHTS, _RECURRENT)
    )
    bias = build("Concat", *(op.real(_BIAS + gate) for gate in gates), axis=0)
    time_first = () if op.option("TimeMajor") else (1, 0, 2)
    sequence = build("Add", build("MatMul", op.real(0, time_first), weights), bias)

    def clip(x: Value, option: str) -> Value:
        limit = np.float32(op.option(option))
        return build("Clip", x, -limit, limit) if limit > 0 else x

    def step(hidden: Value, cell: Value, x: Value) -> list[Value]:
        total = build("Add", x, build("MatMul", hidden, recurrent))
        parts = dict(zip(gates, build.node("Split", [total], len(gates), axis=1, num_outputs=len(gates))))

        def opening(gate: int, cell: Value) -> Value:
            seen = parts[gate]
            if peephole := op.optional(_PEEPHOLES[gate]):
                seen = build("Add", seen, build("Mul", peephole, cell))
            return build("Sigmoid", seen)

        keep = opening(_FORGET, cell)
        admit = opening(_INPUT, cell) if _INPUT in gates else build("Sub", np.float32(1), keep)
        cell = build("Add", build("Mul", keep, cell), build("Mul", admit, op.activate(parts[_CELL])))
        cell = clip(cell, "CellClip")
        hidden = build("Mul", opening(_OUTPUT, cell), op.activate(cell))
        if op.has(_PROJECTION):
            hidden = build("Gemm", hidden, op.real(_PROJECTION), op.optional(_PROJECTION_BIAS), transB=1)
            hidden = clip(hidden, "ProjClip")
        return [hidden, cell, hidden]

    batch = build("Shape", sequence, start=1, end=2)
    units, width = op.tensor(_RECURRENT + _OUTPUT).shape
    states = [build("Expand", np.float32(0), build("Concat", batch, [n], axis=0)) for n in (width, units)]
    body = build.subgraph([Value(dtype=np.dtype(np.float32)) for _ in range(3)], step)
    y = build.node("Scan", [*states, sequence], 3, body=body, num_scan_inputs=1)[2]
    return build.transpose(y, time_first)


@translates("RFFT2D")
def real_fft(build: Builder, op: Operation) -> Value:
    height, width = op.constant(1)
    y = build("DFT", build("Unsqueeze", op.real(0), [-1]), width, -2, onesided=1)
    if (height, op.tensor(0).shape[-2]) != (1, 1):
        y = build("DFT", y, height, -3)
    op.imaginary[op.outputs[0]] = build("Gather", y, 1, axis=-1)
    return build("Gather", y, 0, axis=-1)


@translates("REAL", "IMAG", "COMPLEX_ABS")
def complex_part(build: Builder, op: Operation) -> Value:
    real, imaginary = op.stored(0), op.imaginary.get(op.tensor(0))
    if imaginary is None:
        raise op.unsupported("an input that does not come from RFFT2D")
    if op.name == "COMPLEX_ABS":
        return build("Sqrt", build("Add", build("Mul", real, real), build("Mul", imaginary, imaginary)))
    return real if op.name == "REAL" else imaginary
