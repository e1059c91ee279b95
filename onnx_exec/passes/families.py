"""Standard operators, grouped by what the passes may assume of them."""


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
