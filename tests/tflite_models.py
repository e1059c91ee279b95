"""Writes small TFLite models, and runs models in LiteRT, the oracle."""

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema


class Tensor:
    """A tensor with `data` is a constant, and one with a `feed` is an input."""

    def __init__(
        self, dtype=np.float32, shape=(), data=None, feed=None, scale=None, zero=0, axis=0, **fields
    ):
        self.data, self.feed = data, feed
        array = feed if data is None else data
        if array is not None:
            dtype, shape = array.dtype, shape or array.shape
        fields.setdefault("type", getattr(schema.TensorType, np.dtype(dtype).name.upper()))
        self.table = schema.TensorT(shape=list(shape), **fields)
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            self.table.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )


def fed(array, **fields):
    return Tensor(feed=np.asarray(array), **fields)


def ints(*numbers):
    return Tensor(data=np.array(numbers, np.int32))


def scalar(number, dtype=np.int32):
    return Tensor(data=np.array(number, dtype))


def options(kind, **fields):
    return getattr(schema, kind + "OptionsT")(**fields)


def write(*subgraphs):
    """The bytes of a model. A subgraph is (inputs, outputs, operators), and an operator is
    (name, inputs, outputs, options). A name that the schema lacks is a custom operator."""
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
    for subgraph in subgraphs:
        _add_subgraph(model, *subgraph)
    return pack(model)


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _add_subgraph(model, inputs, outputs, operators):
    used = [*inputs, *outputs, *(tensor for operator in operators for tensor in (*operator[1], *operator[2]))]
    tensors = [tensor for tensor in dict.fromkeys(used) if tensor is not None]

    def indices(chosen):
        return [-1 if tensor is None else tensors.index(tensor) for tensor in chosen]

    for index, tensor in enumerate(tensors):
        tensor.table.name = tensor.table.name or f"t{index}"
        if tensor.data is not None:
            tensor.table.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT(data=np.frombuffer(tensor.data.tobytes(), np.uint8)))
    table = schema.SubGraphT([tensor.table for tensor in tensors], indices(inputs), indices(outputs), [])
    for name, reads, writes, settings in operators:
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        operator = schema.OperatorT(len(model.operatorCodes), indices(reads), indices(writes))
        custom = name if code == schema.BuiltinOperator.CUSTOM else None
        version = 2 if name == "BROADCAST_TO" else 1
        model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom, version, code))
        kind = type(settings).__name__.removesuffix("T")
        if isinstance(settings, bytes):
            operator.customOptions = list(settings)
        elif hasattr(schema.BuiltinOptions2, kind):
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, kind)
            operator.builtinOptions2 = settings
        elif settings:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
            operator.builtinOptions = settings
        table.operators.append(operator)
    model.subgraphs.append(table)


def litert(data, reference=True):
    """An interpreter with the reference kernels, or the default ones that know MediaPipe's operator."""
    kind = interpreter.OpResolverType.BUILTIN_REF if reference else interpreter.OpResolverType.AUTO
    return interpreter.Interpreter(model_content=data, experimental_op_resolver_type=kind, num_threads=1)


def run_litert(data, feeds, reference=True):
    engine = litert(data, reference)
    for detail in engine.get_input_details():
        engine.resize_tensor_input(detail["index"], feeds[detail["name"]].shape)
    engine.allocate_tensors()
    for detail in engine.get_input_details():
        engine.set_tensor(detail["index"], feeds[detail["name"]])
    engine.invoke()
    return [np.asarray(engine.get_tensor(detail["index"])) for detail in engine.get_output_details()]
