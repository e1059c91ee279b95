"""How OpenCL C spells our types, numbers and elementwise functions.

Narrow floats are computed as float. A boolean is an int of 0 or -1, which is what comparing vectors
gives. A function's text is a template: {0}, {1}, {2} are operands of the same width, {T} is the
result's type, {U} its unsigned twin, and {w} the width's suffix.
"""

import math

import numpy as np

from onnx_exec.ir import dtypes

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


def is_supported(dtype: np.dtype, doubles: bool) -> bool:
    if dtype == dtypes.FLOAT64:
        return doubles
    return dtype.kind in "biu" or dtype in (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)


def suffix(width: int) -> str:
    return "" if width == 1 else str(width)


def c_type(dtype: np.dtype, width: int = 1) -> str:
    """The type that values are computed in."""
    if dtype.kind in "iu":
        return "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize] + suffix(width)
    return {dtypes.BOOL: "int", dtypes.FLOAT64: "double"}.get(dtype, "float") + suffix(width)


def memory_type(dtype: np.dtype) -> str:
    return {dtypes.BOOL: "uchar", dtypes.FLOAT16: "half", dtypes.BFLOAT16: "ushort"}.get(dtype) or c_type(
        dtype
    )


def literal(value: float, dtype: np.dtype) -> str:
    if dtype == dtypes.BOOL:
        return "(-1)" if value else "0"
    if dtype.kind in "iu":
        bits = f"({c_type(dtype)}){int(value) % 2**64:#x}UL"
        return str(value) if dtype == dtypes.INT32 and 0 <= value < 2**31 else f"({bits})"
    if not math.isfinite(value):
        return (
            f"(({c_type(dtype)}){'NAN' if math.isnan(value) else '-INFINITY' if value < 0 else 'INFINITY'})"
        )
    text = repr(float(value)) if dtype == dtypes.FLOAT64 else f"{np.float32(value)!s}f"
    return f"({text})" if text[0] == "-" else text


def _same_names(names: str) -> dict[str, str]:
    return {name: f"{name.replace('arc', 'a')}({{0}})" for name in names.split()}


_ANY = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "multiply_add": "{0} * {1} + {2}",
    "negative": "-{0}",
    "second": "{1}",
    # The second operand of these two is never NaN.
    "at_least": "{0} < {1} ? {1} : {0}",
    "at_most": "{0} > {1} ? {1} : {0}",
}
_FLOAT = {
    **_ANY,
    **_same_names("sqrt exp expm1 log log1p tanh erf sin cos tan sinh cosh floor ceil trunc rint"),
    **_same_names("arcsin arccos arctan arcsinh arccosh arctanh"),
    "sigmoid": "1 / (1 + exp(-{0}))",
    # exp of what is at most zero, where an error of 1e-7 beside 1 is enough.
    "decay": "decay_{T}({0})",
    "gelu": "gelu_{T}({0})",
    "divide": "{0} / {1}",
    "floor_divide": "floor({0} / {1})",
    "truncating_divide": "trunc({0} / {1})",
    "fmod": "fmod({0}, {1})",
    "remainder": "remainder_{T}({0}, {1})",
    "power": "pow({0}, {1})",
    "absolute": "fabs({0})",
    "sign": "{0} != {0} ? {0} : sign({0})",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "float16": "from_half_{T}(to_half_{T}({0}))",
    "bfloat16": "as_{T}(convert_uint{w}(to_bfloat_{T}({0})) << 16)",
}
_INTEGER = {
    **_ANY,
    **dict.fromkeys(["floor", "ceil", "trunc", "rint"], "{0}"),
    # Signed overflow is undefined in C, and wraps in NumPy.
    **{
        name: f"as_{{T}}(({{U}})(as_{{U}}({{0}}) {sign} as_{{U}}({{1}})))"
        for name, sign in [("add", "+"), ("subtract", "-"), ("multiply", "*")]
    },
    "truncating_divide": "quotient_{T}({0}, {1})",
    "fmod": "fmod_{T}({0}, {1})",
    "remainder": "modulo_{T}({0}, {1})",
    "floor_divide": "quotient_{T}({0} - modulo_{T}({0}, {1}), {1})",
    "power": "power_{T}({0}, {1})",
    "absolute": "as_{T}(abs({0}))",
    "sign": "{0} > ({T})0 ? ({T})1 : {0} < ({T})0 ? ({T})-1 : ({T})0",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "invert": "~{0}",
    "left_shift": "as_{U}({1}) < ({U}){bits} ? ({T})({0} << {1}) : ({T})0",
    "right_shift": "as_{U}({1}) < ({U}){bits} ? ({T})({0} >> {1}) : {0} < ({T})0 ? ({T})-1 : ({T})0",
}
_BOOLEAN = {**_INTEGER, "maximum": "{0} | {1}", "minimum": "{0} & {1}"}
_TESTS = {
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "isnan": "{0} != {0}",
    "isinf": "isinf({0})",
}
# The drivers' own are several times slower on a CPU.
_FAST = {name: f"{name}_{{T}}({{0}})" for name in ("exp", "erf", "tanh", "sigmoid", "rint")}


def _horner(coefficients: tuple[float, ...], x: str) -> str:
    text = f"{coefficients[0]}f"
    for coefficient in coefficients[1:]:
        text = f"({text} * {x} + {coefficient}f)"
    return text


# 2 exp(r) where |r| <= ln(2) / 2.
_TWICE_EXP = (0.0027502818, 0.016737843, 0.083339066, 0.33333036, 0.99999976, 2.0, 2.0)
# log2 of the normal distribution's tail beyond a, fitted so that a times the tail is good to 2e-7.
_TAIL = (2.3861445e-05, -0.0006893398, 0.007823499, -0.053027656, -0.45904154, -1.1511219, -1.0)
# 2^r on [-0.5, 0.5], to 1e-7.
_EXP2 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)
# 2^r - 1 = r P(r) on [-0.5, 0.5], and log2(1 - erf(a)) = a P(a) on [0, 4]. The highest power comes first.
_EXP2M1 = (0.00015403533, 0.0013390766, 0.009618238, 0.055503573, 0.24022649, 0.6931472)
_ERFC = (
    -4.04015e-05,
    4.212122e-4,
    -1.4641376e-3,
    -7.29797e-4,
    0.028143717,
    -0.1484048,
    -0.91843605,
    -1.6279072,
)


def _power_of_two(sign: int) -> str:
    """Statements that make exp(sign * x) the product of `whole` and `fraction`."""
    scale = f"{sign * 1.442695041}f"
    return f"""const {{T}} shifted = x * {scale} + 12583039.0f, r = x * {scale} - (shifted - 12583039.0f);
    const {{T}} whole = as_{{T}}(as_uint{{w}}(shifted) << 23), fraction = {_horner(_EXP2, "r")};"""


# Each is a function's text from its first parameter to before its closing brace. A clamp's upper
# bound is hidden: knowing both bounds, LLVM turns two instructions into four.
_HELPERS = {
    "exp": f"""{{T}} x) {{{{
    // exp(x) = 2^n exp(r). Results below 2^-125 become zero.
    x = x < -87.0f ? -87.0f : x;
    const volatile float hidden = 89.0f;
    const float top = hidden;
    x = x > top ? top : x;
    const {{T}} shifted = x * 1.442695041f + 12583038.0f, n = shifted - 12583038.0f;
    const {{T}} r = n * 2.12194440e-4f + (n * -0.693359375f + x);
    const {{T}} twice = {_horner(_TWICE_EXP, "r")};
    return twice * as_{{T}}(as_uint{{w}}(shifted) << 23);""",
    "sigmoid": f"""{{T}} x) {{{{
    x = x < -88.7f ? -88.7f : x;
    const volatile float hidden = 87.0f;
    const float top = hidden;
    x = x > top ? top : x;
    {_power_of_two(-1)}
    return 1 / (fraction * whole + 1);""",
    "decay": f"""{{T}} x) {{{{
    {_power_of_two(1)}
    // Tiny results become zero, so that no product with them is denormal.
    return x < -60.0f ? ({{T}})0 : fraction * whole;""",
    "gelu": f"""{{T}} x) {{{{
    // max(x, 0) - |x| tail(|x|)
    const {{T}} a = fabs(x) > 10.0f ? 10.0f : fabs(x), t = {_horner(_TAIL, "a")};
    const {{T}} shifted = t + 12582912.0f, r = t - (shifted - 12582912.0f);
    const {{T}} tail = as_{{T}}(as_uint{{w}}({_horner(_EXP2, "r")}) + (as_uint{{w}}(shifted) << 23));
    return (x < 0.0f ? 0.0f : x) - a * tail;""",
    "exp2m1": f"""{{T}} t) {{{{
    // 2^t - 1, for t within 100 of zero.
    const {{T}} shifted = t + 12583039.0f, r = t - (shifted - 12583039.0f);
    const {{T}} whole = as_{{T}}(as_uint{{w}}(shifted) << 23);
    return whole * r * {_horner(_EXP2M1, "r")} + (whole - 1.0f);""",
    # These two are right to the last bit as they near 1, which GELU's 1 + erf(x) depends on.
    "erf": f"""{{T}} x) {{{{
    const {{T}} a = fabs(x) > 4.0f ? 4.0f : fabs(x);
    return copysign(exp2m1_{{T}}(a * {_horner(_ERFC, "a")}), x);""",
    "tanh": """{T} x) {{
    const {T} m = exp2m1_{T}((fabs(x) > 10.0f ? 10.0f : fabs(x)) * 2.88539008f);
    return copysign(m / (m + 2.0f), x);""",
    "rint": """{T} x) {{
#if defined(POCL_DEVICE_ADDRESS_BITS) && defined(__SSE4_1__) && __clang_major__ >= 14
    return __builtin_elementwise_roundeven(x);
#else
    return rint(x);
#endif""",
    # Halves pass through a variable, since PoCL's vload_half and vstore_half crash on unaligned vectors.
    "to_half": """{T} x) {{
    ushort{w} bits;
    vstore_half{w}(x, 0, (half *)&bits);
    return bits;""",
    "from_half": """ushort{w} bits) {{
    return vload_half{w}(0, (const half *)&bits);""",
    "to_bfloat": """{T} x) {{
    const uint{w} bits = as_uint{w}(x), nearest = bits + 0x7fffu + (bits >> 16 & 1u);
    return convert_ushort{w}((x != x ? bits | 0x400000u : nearest) >> 16);""",
    "remainder": """{T} a, {T} b) {{
    const {T} r = fmod(a, b);
    return r == ({T})0 ? copysign(r, b) : (r < ({T})0) != (b < ({T})0) ? r + b : r;""",
    "quotient": """{T} a, {T} b) {{
    // Dividing by 0, or the least integer by -1, would trap.
    const {T} q = a / (b == ({T})0 || (b < ({T})0 && b == ({T})-1) ? ({T})1 : b);
    return b == ({T})0 ? ({T})0 : b < ({T})0 && b == ({T})-1 ? ({T})-a : q;""",
    "fmod": """{T} a, {T} b) {{
    return b == ({T})0 ? ({T})0 : ({T})(a - quotient_{T}(a, b) * b);""",
    "modulo": """{T} a, {T} b) {{
    const {T} r = fmod_{T}(a, b);
    return r != ({T})0 && (r < ({T})0) != (b < ({T})0) ? ({T})(r + b) : r;""",
    "power": """{T} a, {T} b) {{
    {U} result = 1, base = as_{U}(a);
    for (int bit = 0; bit < {bits}; bit++, base *= base)
        result = (b >> ({T})bit & ({T})1) != ({T})0 ? ({U})(result * base) : result;
    return b < ({T})0 && abs(a) != ({U})1 ? ({T})0 : as_{T}(result);""",
}


def fill_in(template: str, operands: list[str], dtype: np.dtype, width: int, helpers: dict[str, str]) -> str:
    """The text of a template. The helpers that it calls are added to `helpers`, theirs first."""
    name = c_type(dtype, width)
    fields = {"T": name, "U": "u" + name.removeprefix("u"), "w": suffix(width), "bits": 8 * dtype.itemsize}
    for helper, text in _HELPERS.items() if "_{T}(" in template else ():
        if f"{helper}_{{T}}(" in template and f"{helper}_{name}" not in helpers:
            result = f"ushort{suffix(width)}" if helper.startswith("to_") else name
            definition = fill_in(text, [], dtype, width, helpers)
            helpers[f"{helper}_{name}"] = f"INLINE {result} {helper}_{name}({definition}\n}}"
    return template.format(*operands, **fields)


def template(function: str, operand: np.dtype, result: np.dtype, width: int, fast_math: bool) -> str:
    """The template of `function`, given the type of its last operand."""
    if function == "cast" and result == dtypes.BOOL:
        return _as_boolean(f"{{0}} != ({c_type(operand, width)})0", width)
    if function == "cast":
        return "convert_{T}(-{0})" if operand == dtypes.BOOL else "convert_{T}({0})"
    if function == "where":
        mask = _INTEGERS[4 if c_type(result) in ("int", "float") else result.itemsize]
        return f"convert_{mask}{{w}}({{0}}) ? {{1}} : {{2}}" if mask != "int" else "{0} ? {1} : {2}"
    if function in _TESTS:
        if function == "isinf" and not dtypes.is_float(operand):
            return "({T})0"
        text = _TESTS[function].format("-{0}", "-{1}") if operand == dtypes.BOOL else _TESTS[function]
        return _as_boolean(text, width)
    if fast_math and function in _FAST and result == dtypes.FLOAT32:
        return _FAST[function]
    return (_FLOAT if dtypes.is_float(result) else _BOOLEAN if result == dtypes.BOOL else _INTEGER)[function]


def _as_boolean(test: str, width: int) -> str:
    return f"-({test})" if width == 1 else f"convert_int{width}({test})"
