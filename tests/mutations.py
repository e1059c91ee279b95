"""Damages our own test models, and loads and runs what comes of it on NumPy, within limits.

Run as `mutations.py FIRST COUNT`, it prints one line for each seed: the seed, and "result", "refused" or
what went wrong. The caps on memory and time are the whole process's, which is why it is a program.
"""

import contextlib
import random
import resource
import signal
import struct
import sys
import traceback

import numpy as np
import onnx
import psutil
from graphs import normal, parse
from random_graphs import random_graph
from tflite_models import Tensor, fed, ints, options, pack, schema, write

import onnx_exec
from onnx_exec import conformance

MEMORY_BYTES = 1 << 29
CPU_SECONDS = 10
# A long run also damages ONNX's node tests, which take some seconds to make.
LONG = 2000
INTEGERS = (
    0,
    1,
    1,
    2,
    3,
    5,
    7,
    8,
    10,
    16,
    100,
    255,
    -1,
    -1,
    -2,
    -5,
    2**31 - 1,
    -(2**31),
    2**63 - 1,
    -(2**63),
)
FLOATS = (0.0, -1.0, 0.5, 1e30, 1e-40, float("inf"), float("nan"))
WORDS = ("", "Add", "Conv", "If", "Constant", "Identity", "Reshape", "axis", "value", "com.microsoft")
NESTED = """g (float[2,3] x, bool c) => (float[?,?] y, float[?,?,?] all) {
    first, all = Scan(x, rows) <num_scan_inputs = 1, body = b (float[2,3] s, float[3] r) => (t, u) {
        t = Add(s, r)  u = Neg(t)
    }>
    y = If(c) <then_branch = p () => (a) { a = Twice<k = 2.0>(first) },
               else_branch = q () => (e) { e = Abs(x) }>
}
<domain: "", opset_import: ["" : 18]>
Twice <k> (v) => (w) { factor = Constant<value_float: float = @k>()  w = Mul(v, factor) }"""


def onnx_models(long):
    found = [(parse(NESTED, rows=normal(4, 3)), {"x": normal(2, 3), "c": np.array(True)})] * 5
    for seed in range(20):
        model, calls = random_graph(random.Random(seed), most_layers=4).model()
        found.append((model, calls[0][0]))
    for case in conformance.cases(["node"]) if long else ():
        model, ((inputs, _), *_) = conformance.load(case)
        # A Loop may rightly be told to run for ever.
        if all(node.op_type != "Loop" for node in model.graph.node) and model.ByteSize() < 5000:
            found.append((model, dict(zip((value.name for value in model.graph.input), inputs))))
    return found


def tflite_models():
    def weights(*shape):
        return Tensor(data=normal(*shape))

    def quantised(*shape):
        return Tensor(data=normal(*shape, scale=20, dtype=np.int8), scale=[0.1] * shape[0])

    strides = {"strideW": 1, "strideH": 2}
    layers = [
        ("CONV_2D", [weights(4, 3, 3, 4), weights(4)], options("Conv2D", **strides)),
        ("DEPTHWISE_CONV_2D", [weights(1, 3, 3, 4), weights(4)], options("DepthwiseConv2D", **strides)),
        ("AVERAGE_POOL_2D", [], options("Pool2D", filterWidth=2, filterHeight=2, **strides)),
        ("FULLY_CONNECTED", [quantised(4, 4), None], options("FullyConnected", keepNumDims=True)),
        ("ADD", [weights(4)], options("Add", fusedActivationFunction=1)),
        ("PAD", [Tensor(data=np.int32([[0, 0], [1, 1], [0, 2], [0, 0]]))], None),
        ("RESIZE_BILINEAR", [ints(5, 7)], options("ResizeBilinear", halfPixelCenters=True)),
        ("RESHAPE", [ints(1, -1, 1, 4)], None),
        ("STRIDED_SLICE", [ints(0, 0), ints(1, 9), ints(1, 2)], options("StridedSlice", endMask=1)),
        ("TRANSPOSE", [ints(0, 2, 1, 3)], None),
        ("MEAN", [ints(1)], options("Reducer", keepDims=True)),
        ("GATHER", [ints(0, 0)], options("Gather", axis=2)),
        ("SOFTMAX", [], options("Softmax", beta=1.0)),
    ]
    found = []
    for first, second in zip(layers, layers[5:] + layers):
        x, y, z = fed(normal(1, 6, 6, 4)), Tensor(shape=[1, 3, 6, 4]), Tensor(shape=[1, 3, 6, 4])
        operators = [
            (name, [source, *rest], [result], settings)
            for (name, rest, settings), source, result in [(first, x, y), (second, y, z)]
        ]
        found.append((write(([x], [z], operators)), {x.table.name: x.feed}))
        for tensor in (*first[1], *second[1]):
            if tensor:
                tensor.table.name = None
    return found


def damage_bytes(data, rng):
    at, end = rng.randrange(len(data)), rng.randrange(len(data))
    word = struct.pack("<q", rng.choice(INTEGERS))[: rng.choice([1, 4])]
    return rng.choice(
        [
            data[:at] + word + data[at + len(word) :],
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + data[end : end + 8] + data[at + 8 :],
            data[: at + 1] + data[rng.choice([at + 2, len(data)]) :],
        ]
    )


def fields(table):
    """Every (table, name) under a protobuf message, or under one of TFLite's objects."""
    is_proto = hasattr(table, "ListFields")
    for name in [field.name for field, _ in table.ListFields()] if is_proto else vars(table):
        value = getattr(table, name)
        yield table, name
        for item in value if hasattr(value, "append") else [value]:
            if hasattr(item, "ListFields") or hasattr(item, "Pack"):
                yield from fields(item)


def other_than(value, words, rng):
    if isinstance(value, bytes):
        return damage_bytes(value or b"0", rng)
    if isinstance(value, str):
        return rng.choice(words)
    if isinstance(value, float):
        return rng.choice(FLOATS)
    return rng.choice(INTEGERS) if rng.random() < 0.7 else rng.randrange(30)


def damage_field(model, rng):
    """Change, drop or repeat one field, and leave the encoding whole."""
    places = list(fields(model))
    words = [*WORDS, *(value for place in places if isinstance(value := getattr(*place), str))]
    # Most fields only declare shapes, so favour the others.
    table, name = rng.choices(places, [1 if "dim" in name or name == "name" else 5 for _, name in places])[0]
    value = getattr(table, name)
    if isinstance(value, np.ndarray):
        setattr(table, name, value := value.tolist())
    # The schema may not take the new value.
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        if not hasattr(value, "append"):
            setattr(table, name, other_than(value, words, rng))
            return
        at, choice = rng.randrange(len(value)), rng.random()
        if choice < 0.2:
            del value[at]
        elif choice < 0.4:
            value.append(value[at])
        else:
            value[at] = other_than(value[at], words, rng)


def damage_feed(model, feeds, rng):
    """Make an input a constant of the model, where it is folded and its elements can be damaged."""
    for n, value in reversed(list(enumerate(model.graph.input))):
        if isinstance(array := feeds[value.name], np.ndarray | np.generic) and rng.random() < 0.5:
            array = np.array(feeds.pop(value.name))
            if array.size and array.dtype.kind in "if":
                with np.errstate(all="ignore"):
                    array.flat[rng.randrange(array.size)] = np.array(
                        other_than(array.item(0), (), rng)
                    ).astype(array.dtype)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            del model.graph.input[n]


def damaged(seed, onnx_corpus, tflite_corpus):
    rng = random.Random(seed)
    original, feeds = rng.choice(tflite_corpus if seed % 3 == 0 else onnx_corpus)
    feeds, data = dict(feeds), original if seed % 3 == 0 else original.SerializeToString()
    if rng.random() < 0.3:
        return damage_bytes(data, rng), feeds
    model = schema.ModelT.InitFromPackedBuf(data) if seed % 3 == 0 else onnx.ModelProto.FromString(data)
    if moved := seed % 3 and rng.random() < 0.4:
        damage_feed(model, feeds, rng)
    for _ in range(rng.choice([1, 1, 2]) - moved):
        damage_field(model, rng)
    try:
        return pack(model) if seed % 3 == 0 else model.SerializeToString(), feeds
    except (TypeError, AttributeError, OverflowError, struct.error):
        return damage_bytes(data, rng), feeds


class OutOfTime(BaseException):
    """No `except Exception` turns this into a refusal."""


def out_of_time(*_):
    raise OutOfTime


def outcome(data, feeds):
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        onnx_exec.InferenceSession(data, "numpy").run(None, feeds)
    except onnx_exec.Error:
        return "refused"
    except (Exception, OutOfTime) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{error!r:.200} at {place.filename}:{place.lineno}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "result"


def limit_process():
    signal.signal(signal.SIGPROF, out_of_time)
    cap = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    corpora = onnx_models(long=count >= LONG), tflite_models()
    limit_process()
    for seed in range(first, first + count):
        print(seed, outcome(*damaged(seed, *corpora)), flush=True)
