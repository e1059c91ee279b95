"""Each translation against LiteRT, directly and as the ONNX file that it exports to."""

import struct

import numpy as np
import onnx
import pytest
from graphs import assert_same, normal, reference
from tflite_models import Tensor, fed, ints, options, run_litert, scalar, schema, write

import onnx_exec
from onnx_exec.converters.onnx_export import export_model
from onnx_exec.converters.tflite import import_tflite

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


def x(*shape, seed=0, **fields):
    return fed(normal(*shape, seed=seed, scale=2), **fields)


def weights(*shape, seed=1):
    return Tensor(data=normal(*shape, seed=seed, scale=0.5))


def noise(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(max(limits.min, -limits.max), limits.max, shape, dtype)


def fed_ints(*numbers):
    return fed(np.array(numbers, np.int32))


def compare(*subgraphs, atol=1e-5, reference_kernels=True):
    inputs, outputs, _ = subgraphs[0]
    data = write(*subgraphs)
    feeds = {tensor.table.name: tensor.feed for tensor in inputs}
    want = run_litert(data, feeds, reference_kernels)
    for tensor, array in zip(outputs, want):
        tensor.table.shape = list(array.shape)
    data = write(*subgraphs)
    proto = export_model(import_tflite(data))
    onnx.checker.check_model(proto, full_check=True)
    for got in onnx_exec.InferenceSession(data, "numpy").run(None, feeds), reference(proto, feeds):
        if atol < 1:
            assert_same(got, want, atol=atol)
        else:
            assert (got[0].dtype, got[0].shape) == (want[0].dtype, want[0].shape)
            assert np.abs(got[0].astype(int) - want[0]).max() <= atol
            assert len(np.unique(want[0])) > 4


def check(name, inputs, settings=None, out=np.float32, **tolerances):
    outputs = [each if isinstance(each, Tensor) else Tensor(each) for each in np.array(out, object, ndmin=1)]
    feeds = [tensor for tensor in inputs if tensor is not None and tensor.feed is not None]
    compare((feeds, outputs, [(name, inputs, outputs, settings)]), **tolerances)


UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG_SOFTMAX LOGISTIC NEG RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1"


@pytest.mark.parametrize("name", f"{UNARY} ROUND SIGN SIN SQUARE TANH ZEROS_LIKE".split())
def test_unary(name):
    check(name, [fed(np.float32([[-7, -2.5, -0.5, 0], [0.25, 0.5, 1.5, 7]]))])


@pytest.mark.parametrize("name", ["LOG", "SQRT", "RSQRT"])
def test_positive_unary(name):
    check(name, [fed(np.float32([0.1, 1, 30]))])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    "name", ["ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE"]
)
def test_binary_with_either_sign(name, dtype):
    check(name, [fed(np.array([[-7], [7], [6]], dtype)), fed(np.array([-3, 2], dtype))], out=dtype)


@pytest.mark.parametrize("name", ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"])
def test_comparison(name):
    check(name, [fed_ints(1, 2, 3), scalar(2)], out=bool)


@pytest.mark.parametrize("activation", [RELU, RELU_N1_TO_1, RELU6])
def test_fused_activation(activation):
    check("MUL", [x(4, 5), x(4, 5, seed=1)], options("Mul", fusedActivationFunction=activation))


def test_activations_with_options():
    check("LEAKY_RELU", [x(9)], options("LeakyRelu", alpha=0.3))
    check("GELU", [x(9)], options("Gelu", approximate=True))
    check("GELU", [x(9)], options("Gelu"))
    check("SOFTMAX", [x(2, 3, 4)], options("Softmax", beta=0.5))
    check("PRELU", [x(1, 2, 3, 4), weights(1, 1, 4)])
    check("L2_NORMALIZATION", [fed(np.float32([[3, 4], [0, 0]]))], options("L2Norm"))


def test_logic_and_selection():
    a, b = np.array([True, False, True]), np.array([True, False, False])
    check("LOGICAL_AND", [fed(a), fed(b)], out=bool)
    check("LOGICAL_OR", [fed(a), fed(b)], out=bool)
    check("LOGICAL_NOT", [fed(a)], out=bool)
    check("BITWISE_XOR", [fed_ints(5, 9), ints(3, 1)], out=np.int32)
    check("SELECT", [fed(a), x(3, 3), x(3, 3, seed=1)])
    check("SELECT_V2", [fed(a), x(3, 3), x(3, 1, seed=1)])
    check("WHERE", [fed(np.stack([a, b]))], out=np.int64)
    check("CAST", [x(9)], out=np.int32)
    check("ADD_N", [x(3), x(3, seed=1), x(3, seed=2)])
    check("POW", [x(3), scalar(2, np.float32)])


@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"])
def test_reduction(name):
    check(name, [x(2, 3, 4), ints(-1, 2, 0)], options("Reducer", keepDims=True))
    check(name, [x(2, 3, 4), fed(np.int32(1))], options("Reducer"))


def test_other_reductions():
    flags = np.array([[True, False], [True, True], [False, False]])
    check("REDUCE_ANY", [fed(flags), ints(1)], options("Reducer"), bool)
    check("REDUCE_ALL", [fed(flags), ints(1)], options("Reducer"), bool)
    check("ARG_MAX", [x(3, 4), scalar(-1)], options("ArgMax", outputType=2), np.int32)
    check("ARG_MIN", [x(3, 4), scalar(0)], options("ArgMin", outputType=4), np.int64)
    check("CUMSUM", [x(3, 4), scalar(1)], options("Cumsum", exclusive=True, reverse=True))
    check("TOPK_V2", [x(3, 5), scalar(2)], out=[np.float32, np.int32])


@pytest.mark.parametrize("padding", [SAME, VALID])
@pytest.mark.parametrize("strides", [{"strideH": 1, "strideW": 1}, {"strideH": 2, "strideW": 3}])
def test_windows(padding, strides):
    image, window = x(2, 8, 7, 4), {"padding": padding, **strides}
    check("CONV_2D", [image, weights(6, 3, 4, 4), weights(6)], options("Conv2D", **window))
    check("CONV_2D", [image, weights(6, 1, 1, 2), weights(6)], options("Conv2D", **window))
    depthwise = options("DepthwiseConv2D", depthMultiplier=2, **window)
    check("DEPTHWISE_CONV_2D", [image, weights(1, 2, 3, 8), weights(8)], depthwise)
    volume = [x(1, 4, 5, 6, 2), weights(2, 3, 3, 2, 3), weights(3)]
    check("CONV_3D", volume, options("Conv3D", strideD=1, **window))
    for name in "AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D":
        check(name, [image], options("Pool2D", filterHeight=3, filterWidth=4, **window))


def test_same_padding_with_dilation():
    dilated = options("Conv2D", strideH=1, strideW=1, dilationHFactor=3, dilationWFactor=2)
    check("CONV_2D", [x(1, 8, 7, 2), weights(3, 2, 3, 2), weights(3)], dilated)


@pytest.mark.parametrize("shape", [ints, fed_ints])
@pytest.mark.parametrize(
    ("padding", "kernel", "size"), [(SAME, 3, 8), (SAME, 4, 7), (SAME, 1, 8), (VALID, 3, 9), (VALID, 3, 10)]
)
def test_transpose_conv(shape, padding, kernel, size):
    inputs = [shape(1, size, size, 3), weights(3, kernel, kernel, 2), x(1, 4, 4, 2), weights(3)]
    check("TRANSPOSE_CONV", inputs, options("TransposeConv", padding=padding, strideH=2, strideW=2))


def test_mediapipe_transposed_convolution():
    inputs, out = [x(1, 4, 3, 2), weights(3, 2, 2, 2), weights(3)], Tensor(shape=(1, 8, 6, 3))
    check("Convolution2DTransposeBias", inputs, struct.pack("<3i", 1, 2, 2), out, reference_kernels=False)


@pytest.mark.parametrize("grid", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
def test_resize(grid):
    check("RESIZE_BILINEAR", [x(1, 3, 8, 2), ints(9, 4)], options("ResizeBilinear", **grid))
    nearest = options("ResizeNearestNeighbor", **grid)
    check("RESIZE_NEAREST_NEIGHBOR", [x(1, 3, 8, 2), fed_ints(9, 4)], nearest)


def test_image_rearrangements():
    check("DEPTH_TO_SPACE", [x(1, 2, 3, 8)], options("DepthToSpace", blockSize=2))
    check("SPACE_TO_DEPTH", [x(1, 4, 6, 3)], options("SpaceToDepth", blockSize=2))
    check("SPACE_TO_BATCH_ND", [x(2, 3, 4, 2), ints(2, 3), ints([1, 0], [0, 2])])
    check("BATCH_TO_SPACE_ND", [x(12, 2, 2, 3), ints(2, 3), ints([1, 0], [0, 2])])


def test_local_response_normalization():
    """LiteRT's reference kernel leaves the last channel out of the window. Its default kernel does not."""
    response = options("LocalResponseNormalization", radius=1, bias=2, alpha=0.3, beta=0.6)
    check("LOCAL_RESPONSE_NORMALIZATION", [x(1, 2, 2, 5)], response, reference_kernels=False)


def test_matrix_products():
    check("FULLY_CONNECTED", [x(2, 3, 4), weights(5, 6), None], options("FullyConnected"))
    keep = options("FullyConnected", keepNumDims=True, fusedActivationFunction=RELU)
    check("FULLY_CONNECTED", [x(2, 3, 4), weights(5, 4), weights(5)], keep)
    check("BATCH_MATMUL", [x(2, 4, 3), weights(5, 4)], options("BatchMatMul", adjX=True, adjY=True))


def test_shapes():
    check("RESHAPE", [x(2, 6), fed_ints(-1, 4)])
    check("RESHAPE", [x(2, 6)], options("Reshape", newShape=[3, 4]))
    check("SQUEEZE", [x(1, 3, 1)], options("Squeeze", squeezeDims=[-1]))
    check("SQUEEZE", [x(1, 3, 1)], options("Squeeze"))
    check("EXPAND_DIMS", [x(2, 3), scalar(-1)])
    check("TRANSPOSE", [x(2, 3, 4), ints(-1, 0, 1)])
    check("TILE", [x(2, 3), ints(2, 3)])
    check("BROADCAST_TO", [x(2, 1), ints(3, 2, 4)])
    check("BROADCAST_ARGS", [fed_ints(3, 1), ints(2, 1, 5)], out=np.int32)
    check("REVERSE_V2", [x(2, 3), ints(1)])
    check("SHAPE", [x(2, 3)], options("Shape", outType=2), np.int32)
    check("RANK", [x(2, 3)], out=np.int32)
    check("FILL", [fed_ints(2, 3), scalar(1.5, np.float32)])
    check("RANGE", [scalar(1), fed(np.int32(9)), scalar(3)], out=np.int32)


def test_joins_and_cuts():
    check("PACK", [x(2, 3), x(2, 3, seed=1)], options("Pack", valuesCount=2, axis=-1))
    check("UNPACK", [x(3, 2)], options("Unpack", num=2, axis=-1), [np.float32] * 2)
    check("SPLIT", [scalar(-1), x(3, 4)], options("Split", numSplits=2), [np.float32] * 2)
    check("SPLIT_V", [x(3, 7), ints(2, -1, 1), scalar(1)], options("SplitV", numSplits=3), [np.float32] * 3)
    check("SLICE", [x(4, 5), fed_ints(1, 2), ints(-1, 2)])
    check("DYNAMIC_UPDATE_SLICE", [x(4, 5), x(2, 2), fed_ints(1, 9)])


@pytest.mark.parametrize("bounds", [ints, fed_ints])
@pytest.mark.parametrize(
    ("begin", "end", "strides", "masks"),
    [
        ((1, 4, 0), (3, 0, 0), (1, -2, -1), {"beginMask": 4, "endMask": 6}),
        ((-1, 1, 0), (0, 2, 4), (1, 1, 2), {"shrinkAxisMask": 3}),
        ((1, 0, 2), (3, 0, 3), (1, 1, 1), {"ellipsisMask": 2, "shrinkAxisMask": 4}),
        ((0, 1, 0, 1), (0, 3, 0, 4), (1, 1, 1, 1), {"newAxisMask": 5}),
        ((0, 0, 1), (0, 0, 4), (1, 1, 1), {"ellipsisMask": 1, "newAxisMask": 2}),
    ],
)
def test_strided_slice(bounds, begin, end, strides, masks):
    inputs = [x(4, 5, 6), bounds(*begin), bounds(*end), ints(*strides)]
    check("STRIDED_SLICE", inputs, options("StridedSlice", **masks))


def test_strided_slice_by_offsets():
    inputs = [x(4, 5), ints(1, 2), ints(2, 3), ints(1, 1)]
    check("STRIDED_SLICE", inputs, options("StridedSlice", offset=True))


def test_padding():
    check("PADV2", [x(2, 3), ints([1, 0], [2, 3]), scalar(7, np.float32)])
    check("MIRROR_PAD", [x(2, 3), ints([1, 0], [2, 1])], options("MirrorPad", mode=0))
    check("MIRROR_PAD", [x(2, 3), ints([2, 0], [1, 3])], options("MirrorPad", mode=1))


def test_indexing():
    check("GATHER", [x(3, 4), fed_ints([3, 0], [1, 1])], options("Gather", axis=1))
    check("GATHER", [x(2, 3, 4, 5), fed_ints([3, 0], [1, 2])], options("Gather", axis=2, batchDims=1))
    check("GATHER_ND", [x(3, 4, 2), fed_ints([2, 3], [0, 1])])
    check("SCATTER_ND", [fed_ints([2], [0], [2]), x(3, 2), ints(4, 2)])
    check("EMBEDDING_LOOKUP", [fed_ints(2, 0, 2), weights(3, 4)])
    on, off = scalar(5, np.float32), scalar(-1, np.float32)
    check("ONE_HOT", [fed_ints([0, -1], [2, 3]), scalar(3), on, off], options("OneHot", axis=1))


def test_per_channel_int8_is_within_one_step():
    image, scales = fed(noise(np.int8, 1, 5, 5, 3), scale=0.02, zero=-5), np.array([0.002, 0.01, 0.005])
    bias = Tensor(data=np.int32([900, -300, 50]), scale=0.02 * scales)
    window = {"strideH": 1, "strideW": 1, "fusedActivationFunction": RELU6}
    out = Tensor(np.int8, scale=0.03, zero=-128)
    filters = Tensor(data=noise(np.int8, 3, 2, 2, 3), scale=scales)
    check("CONV_2D", [image, filters, bias], options("Conv2D", **window), out, atol=1)
    filters = Tensor(data=noise(np.int8, 1, 3, 3, 3), scale=scales, axis=3)
    depthwise = options("DepthwiseConv2D", depthMultiplier=1, **window)
    check("DEPTHWISE_CONV_2D", [image, filters, bias], depthwise, out, atol=1)


def test_other_quantised_operators_are_within_one_step():
    a, b = fed(noise(np.uint8, 4, 6), scale=0.02, zero=100), fed(noise(np.uint8, 6), scale=0.01, zero=3)
    check("ADD", [a, b], options("Add"), Tensor(np.uint8, scale=0.04, zero=50), atol=1)
    check("PAD", [a, ints([1, 1], [0, 2])], None, Tensor(np.uint8, scale=0.02, zero=100), atol=1)
    check("SOFTMAX", [a], options("Softmax", beta=1), Tensor(np.uint8, scale=1 / 256), atol=1)
    check("QUANTIZE", [a], None, Tensor(np.int8, scale=0.03, zero=-20), atol=1)
    check("QUANTIZE", [x(20)], None, Tensor(np.int16, scale=0.001), atol=1)
    check("DEQUANTIZE", [a])


def test_16_bit_activations_with_a_64_bit_bias():
    filters, bias = noise(np.int8, 4, 6), np.int64([90000, -3000, 0, 5])
    inputs = [
        fed(noise(np.int16, 3, 6), scale=1e-4),
        Tensor(data=filters, scale=0.01),
        Tensor(data=bias, scale=1e-6),
    ]
    check("FULLY_CONNECTED", inputs, options("FullyConnected"), Tensor(np.int16, scale=5e-4), atol=1)


def test_dynamic_range_weights():
    """LiteRT rounds the activations to 8 bits as well, which these ones survive exactly."""
    rows = np.concatenate([noise(np.int8, 3, 7), np.full((3, 1), 127)], axis=1).astype(np.float32)
    matrix = Tensor(data=noise(np.int8, 4, 8), scale=[0.01, 0.02, 0.03, 0.04])
    check("FULLY_CONNECTED", [fed(rows / 64), matrix, weights(4)], options("FullyConnected"))
    check("EMBEDDING_LOOKUP", [fed_ints(3, 0, 3), matrix])


def test_4_bit_weights():
    packed = Tensor(shape=(3, 4), data=noise(np.int8, 6), scale=0.5, type=schema.TensorType.INT4)
    check("EMBEDDING_LOOKUP", [fed_ints(2, 0, 1), packed])


@pytest.mark.parametrize("blocked", [False, True])
def test_sparse_float16_weights(blocked):
    def dense(size):
        return schema.DimensionMetadataT(denseSize=size)

    rows = schema.DimensionMetadataT(
        format=schema.DimensionType.SPARSE_CSR,
        arraySegmentsType=schema.SparseIndexVector.Int32Vector,
        arraySegments=schema.Int32VectorT([0, 2, 2, 3]),
        arrayIndicesType=schema.SparseIndexVector.Uint8Vector,
        arrayIndices=schema.Uint8VectorT([0, 2, 1]),
    )
    sparsity = schema.SparsityParametersT([0, 1], None, [dense(3), rows])
    if blocked:
        sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], [dense(3), rows, dense(2), dense(4)])
    shape, count = ((6, 12), 24) if blocked else ((3, 4), 3)
    stored = Tensor(shape=shape, data=normal(count, dtype=np.float16), sparsity=sparsity)
    half, full, offset, out = Tensor(np.float16, shape), Tensor(shape=shape), x(1), Tensor()
    steps = [("DENSIFY", [stored], [half], None), ("DEQUANTIZE", [half], [full], None)]
    compare(([offset], [out], [*steps, ("ADD", [full, offset], [out], None)]))


@pytest.mark.parametrize("elaborate", [False, True])
def test_lstm(elaborate):
    """The elaborate one has peepholes, a projection, clips, and no input gate of its own."""
    batch, units, width = 2, 4, 3 if elaborate else 4
    inputs = [x(5, batch, 6) if elaborate else x(batch, 5, 6)]
    for shape in (units, 6), (units, width):
        inputs += [weights(*shape, seed=gate) for gate in range(4)]
    inputs += [None, weights(units, seed=8), weights(units, seed=9)] if elaborate else [None] * 3
    inputs += [weights(units, seed=gate) for gate in range(4)]
    inputs += [weights(width, units), weights(width)] if elaborate else [None] * 2
    inputs += [Tensor(shape=(batch, size), isVariable=True) for size in (width, units)]
    limits = {}
    if elaborate:
        inputs[1] = inputs[5] = inputs[12] = None
        limits = {"cellClip": 0.7, "projClip": 0.5, "timeMajor": True}
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, **limits)
    check("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, settings)


@pytest.mark.parametrize("part", ["REAL", "IMAG", "COMPLEX_ABS"])
@pytest.mark.parametrize("height", [1, 2])
def test_spectrum(part, height):
    frames, out = x(3, height, 6), Tensor()
    spectrum, flat = Tensor(np.complex64, (3, height, 5)), Tensor(np.complex64, (3 * height, 5))
    steps = [
        ("RFFT2D", [frames, ints(height, 8)], [spectrum], None),
        ("RESHAPE", [spectrum, ints(-1, 5)], [flat], None),
    ]
    compare(([frames], [out], [*steps, (part, [flat], [out], None)]))


def binary_subgraph(name, constant, dtype=np.float32):
    value, out = Tensor(shape=(1,)), Tensor(dtype, (1,))
    return [value], [out], [(name, [value, Tensor(data=np.float32([constant]))], [out], None)]


@pytest.mark.parametrize("start", [3, 200])
def test_while(start):
    value, out = fed(np.float32([start])), Tensor(shape=(1,))
    loop = ("WHILE", [value], [out], options("While", condSubgraphIndex=1, bodySubgraphIndex=2))
    compare(([value], [out], [loop]), binary_subgraph("LESS", 100, bool), binary_subgraph("MUL", 2))


@pytest.mark.parametrize("condition", [False, True])
def test_if(condition):
    inputs, out = [fed([condition]), x(1)], Tensor(shape=(1,))
    branch = ("IF", inputs, [out], options("If", thenSubgraphIndex=1, elseSubgraphIndex=2))
    compare((inputs, [out], [branch]), binary_subgraph("ADD", 5), binary_subgraph("MUL", 2))


def test_composite():
    value, out = x(1), Tensor(shape=(1,))
    settings = options(
        "StableHLOComposite", name="twice", decompositionSubgraphIndex=1, compositeAttributes=[]
    )
    compare(([value], [out], [("STABLEHLO_COMPOSITE", [value], [out], settings)]), binary_subgraph("MUL", 2))
