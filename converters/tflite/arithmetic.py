"""Elementwise operators, activations, casts and reductions."""

import numpy as np

from onnx_exec.converters.builder import Builder
from onnx_exec.converters.tflite.operation import Operation, real_dtype, translates
from onnx_exec.ir.graph import Value

_SAME_MEANING = {
    "ABS": "Abs",
    "ADD": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "DIV": "Div",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOG": "Log",
    "LOG_SOFTMAX": "LogSoftmax",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "NEG": "Neg",
    "POW": "Pow",
    "PRELU": "PRelu",
    "RELU": "Relu",
    "ROUND": "Round",
    "SELECT_V2": "Where",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SUB": "Sub",
    "TANH": "Tanh",
}
_CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_ALL": "ReduceMin",
}


@translates(*_SAME_MEANING, activates=True)
def same_meaning(build: Builder, op: Operation) -> Value:
    return build(_SAME_MEANING[op.name], *op.all_real())


@translates(*_CLIPS)
def clip(build: Builder, op: Operation) -> Value:
    return build("Clip", op.real(0), *map(op.scalar, _CLIPS[op.name]))


@translates("LEAKY_RELU")
def leaky_relu(build: Builder, op: Operation) -> Value:
    return build("LeakyRelu", op.real(0), alpha=op.option("Alpha", 0.0))


@translates("GELU")
def gelu(build: Builder, op: Operation) -> Value:
    return build("Gelu", op.real(0), approximate="tanh" if op.option("Approximate") else "none")


@translates("SOFTMAX")
def softmax(build: Builder, op: Operation) -> Value:
    x, beta = op.real(0), op.option("Beta")
    return build("Softmax", x if beta == 1 else build("Mul", x, op.scalar(beta)), axis=-1)


@translates("RSQRT")
def rsqrt(build: Builder, op: Operation) -> Value:
    return build("Reciprocal", build("Sqrt", op.real(0)))


@translates("SQUARE", "SQUARED_DIFFERENCE")
def square(build: Builder, op: Operation) -> Value:
    x = op.real(0) if op.name == "SQUARE" else build("Sub", op.real(0), op.real(1))
    return build("Mul", x, x)


@translates("NOT_EQUAL")
def not_equal(build: Builder, op: Operation) -> Value:
    return build("Not", build("Equal", op.real(0), op.real(1)))


@translates("ADD_N")
def add_n(build: Builder, op: Operation) -> Value:
    total, *others = op.all_real()
    for x in others:
        total = build("Add", total, x)
    return total


@translates("FLOOR_DIV")
def floor_div(build: Builder, op: Operation) -> Value:
    x, y = op.real(0), op.real(1)
    if real_dtype(op.tensor(0)).kind == "f":
        return build("Floor", build("Div", x, y))
    return build("Div", build("Sub", x, build("Mod", x, y)), y)


@translates("FLOOR_MOD")
def floor_mod(build: Builder, op: Operation) -> Value:
    x, y = op.real(0), op.real(1)
    if real_dtype(op.tensor(0)).kind != "f":
        return build("Mod", x, y)
    rest = build("Mod", x, y, fmod=1)
    wrong_sign = build("Less", build("Mul", rest, build("Sign", y)), op.scalar(0))
    return build("Where", wrong_sign, build("Add", rest, y), rest)


@translates("SELECT")
def select(build: Builder, op: Operation) -> Value:
    condition = op.stored(0)
    if op.rank(0) == 1 and op.rank(1) > 1:
        condition = build("Unsqueeze", condition, range(1, op.rank(1)))
    return build("Where", condition, op.real(1), op.real(2))


@translates("CAST", moves=True)
def cast(build: Builder, op: Operation) -> Value:
    if "c" in (op.tensor(0).dtype.kind, op.outputs[0].dtype.kind):
        raise op.unsupported("complex numbers")
    return build.cast(op.stored(0), op.outputs[0].dtype)


@translates("QUANTIZE", "DEQUANTIZE")
def change_quantization(build: Builder, op: Operation) -> Value:
    """The importer does the work, except for float16 weights, which have no scale."""
    x = op.real(0)
    return build.cast(x, np.float32) if real_dtype(op.tensor(0)) != np.float32 else x


@translates(*_REDUCTIONS)
def reduce(build: Builder, op: Operation) -> Value:
    axes = op.sizes(1)
    if axes.const is not None:
        # TFLite allows an axis twice.
        rank = op.rank(0)
        axes = Value.constant(np.unique(np.where(axes.const < 0, axes.const + rank, axes.const)))
        if axes.shape == (0,):
            return op.real(0)
    may_be_empty = 1 if axes.const is None else None
    keep = op.option("KeepDims")
    return build(_REDUCTIONS[op.name], op.real(0), axes, keepdims=keep, noop_with_empty_axes=may_be_empty)


@translates("ARG_MAX", "ARG_MIN")
def arg_extreme(build: Builder, op: Operation) -> Value:
    kind = "ArgMax" if op.name == "ARG_MAX" else "ArgMin"
    return build.cast(build(kind, op.real(0), axis=op.constant(1)[0], keepdims=0), op.outputs[0].dtype)


@translates("CUMSUM")
def cumsum(build: Builder, op: Operation) -> Value:
    axis = build.reshape(op.stored(1), [])
    return build("CumSum", op.real(0), axis, exclusive=op.option("Exclusive"), reverse=op.option("Reverse"))


@translates("TOPK_V2")
def top_k(build: Builder, op: Operation) -> list[Value]:
    values, indices = build.node("TopK", [op.real(0), op.sizes(1)], 2)
    return [values, build.cast(indices, op.outputs[1].dtype)]


@translates("L2_NORMALIZATION", activates=True)
def l2_normalization(build: Builder, op: Operation) -> Value:
    x = op.real(0)
    return build("Div", x, build("Max", build("ReduceL2", x, [-1]), op.scalar(1e-6)))
