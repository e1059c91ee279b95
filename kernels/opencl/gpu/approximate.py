"""NVIDIA's approximate instructions, for results that are stored narrow and so hide their errors."""

from onnx_exec.kernels.opencl.expr import Call, Const
from onnx_exec.kernels.opencl.gelu import gelu_argument

# The functions that do not turn an error in the last bit into a large one.
SMOOTH = frozenset(
    "add subtract multiply divide negative absolute maximum minimum exp erf sigmoid tanh sqrt".split()  # noqa: SIM905
)
FORMULAS = {
    **{name: f"quick_{name}({{}})" for name in ("exp", "erf", "tanh", "gelu", "swish")},
    "sigmoid": "quick_inverse(1 + quick_exp(-{}))",
    "divide": "{} * quick_inverse({})",
    "at_least": "quick_at_least({}, {})",
    "at_most": "quick_at_most({}, {})",
}
HELPERS = {
    # Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7.
    "erf": """INLINE float quick_erf(const float x) {
    const float t = quick_inverse(fabs(x) * 0.3275911f + 1);
    const float p = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
    return copysign(1 - (p * t + 0.254829592f) * t * quick_exp(-x * x), x);
}""",
    # A minimax fit, which is good to 2.6e-5.
    "gelu": """INLINE float quick_gelu(const float x) {
    const float square = fmin(x * x, 49.0f), middle = 0.5f * x;
    const float slope = (-3.5151682e-4f * square + 3.7005646e-2f) * square + 0.79750788f;
    return middle * quick_tanh(x * slope) + middle;
}""",
    "swish": """INLINE float quick_swish(const float x) {
    const float middle = 0.5f * x;
    return middle * quick_tanh(middle) + middle;
}""",
}


def simplified(x: Call) -> Call:
    """The same in fewer instructions."""
    if x.function == "divide" and isinstance(divisor := x.args[1], Const) and abs(divisor.value) > 1e-30:
        return Call("multiply", [x.args[0], Const(1 / divisor.value, x.dtype)])
    if x.function != "multiply":
        return x
    if argument := gelu_argument(x):
        return Call("gelu", [argument])
    for value, gate in x.args, x.args[::-1]:
        if isinstance(gate, Call) and gate.function == "sigmoid" and gate.args[0] is value:
            return Call("swish", [value])
    return x
