"""Standard operators, grouped by what inference and the passes may assume of them."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = names("Conv ConvTranspose MatMul Gemm")
# They rearrange, select or repeat the elements of their first input.
VIEWS = names(
    """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Split Expand Tile Gather GatherElements
    GatherND DepthToSpace SpaceToDepth"""
)
POOLS = names("MaxPool AveragePool GlobalMaxPool GlobalAveragePool")
# Functions of one tensor whose result is never much larger than it.
ACTIVATIONS = names(
    """Relu LeakyRelu Elu Selu Celu Gelu Mish Swish Sigmoid HardSigmoid HardSwish Tanh Erf Softplus Softsign
    ThresholdedRelu Abs Neg"""
)
NORMS = names(
    "BatchNormalization InstanceNormalization LayerNormalization GroupNormalization RMSNormalization"
)
ARITHMETIC = names("Add Sub Mul Div Sum Mean Max Min PRelu")
COMPARISONS = names("Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf")
UNARY = ACTIVATIONS | names(
    """Identity Cast Exp Log Sqrt Reciprocal Sign Floor Ceil Round Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh
    Acosh Atanh Shrink Not BitwiseNot IsNaN IsInf"""
)
REDUCTIONS = names(
    """ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceSumSquare"""
)
# They take the channels on axis 1, and space after them.
SPATIAL = POOLS | names(
    """Conv ConvTranspose ConvInteger QLinearConv DeformConv LpPool GlobalLpPool LRN BatchNormalization
    InstanceNormalization GroupNormalization DepthToSpace SpaceToDepth GridSample"""
)
BROADCASTING = names(
    """Add Sub Mul Div Pow Mod Sum Mean Max Min Where And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual
    BitwiseAnd BitwiseOr BitwiseXor"""
)
RECURRENT = names("RNN GRU LSTM")
# From this opset on, the first input of a Gemm and its result need not be matrices.
GEMM_OF_ANY_RANK = 29
