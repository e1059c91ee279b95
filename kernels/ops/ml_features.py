"""The ai.onnx.ml operators that prepare features and name results."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnx_exec.ir import dtypes
from onnx_exec.kernels import arrays as xp
from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op

ml_op = partial(op, domain="ai.onnx.ml")


def strings_or_integers(strings: Sequence[str], integers: Sequence[int]) -> np.ndarray:
    """Whichever of two rival attributes is set."""
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def _look_up(x: Array, keys: Iterable[Any], values: np.ndarray, default: Any) -> np.ndarray:
    # NaN equals nothing, so None stands for it.
    places = {key if key == key else None: n for n, key in zip(range(len(values)), keys, strict=True)}
    found = [places.get(key if key == key else None, -1) for key in np.asarray(x).ravel().tolist()]
    return np.append(values, np.array(default, values.dtype))[found].reshape(x.shape)


@ml_op("LabelEncoder", 2)
def label_encoder(x: Array, **attributes: Any) -> Array:
    keys = next(given for name, given in attributes.items() if name.startswith("keys_"))
    name = next(name for name in attributes if name.startswith("values_"))
    dtype = {"values_strings": object, "values_floats": np.float32, "values_int64s": np.int64}.get(name)
    values = np.asarray(attributes[name], dtype)
    kind, default = {"O": ("string", "_Unused"), "f": ("float", -0.0)}.get(values.dtype.kind, ("int64", -1))
    default = attributes.get("default_tensor", attributes.get(f"default_{kind}", default))
    return _look_up(x, keys, values, default)


@ml_op("CategoryMapper")
def category_mapper(
    x: Array,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    if x.dtype == dtypes.STRING:
        return _look_up(x, cats_strings, np.array(cats_int64s, np.int64), default_int64)
    return _look_up(x, cats_int64s, np.array(cats_strings, object), default_string)


@ml_op("LabelEncoder")
def positional_label_encoder(x: Array, *, classes_strings: Sequence[str], **defaults: Any) -> Array:
    positions = range(len(classes_strings))
    return category_mapper(x, cats_strings=classes_strings, cats_int64s=positions, **defaults)


@ml_op("OneHotEncoder")
def one_hot_encoder(
    x: Array, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Array:
    categories = strings_or_integers(cats_strings, cats_int64s)
    hot = x.astype(categories.dtype)[..., None] == categories
    if not zeros and not np.asarray(hot).any(-1).all():
        raise IndexError("a value is in none of the categories, and `zeros` is 0")
    return hot.astype(np.float32)


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Array, indices: Array) -> Array:
    return xp.take(x[None] if x.ndim == 1 else x, indices.reshape(-1), -1)


@ml_op("Binarizer")
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


@ml_op("Scaler")
def scaler(x: Array, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Array:
    x = x if dtypes.is_float(x.dtype) else x.astype(np.float32)
    return ((x - np.array(offset, np.float32)) * np.array(scale, np.float32)).astype(np.float32)


@ml_op("Normalizer")
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    x = x.astype(np.float32)
    if norm == "MAX":
        divisor = x.max(-1, keepdims=True)
    elif norm == "L1":
        divisor = abs(x).sum(-1, keepdims=True)
    elif norm == "L2":
        divisor = np.sqrt((x * x).sum(-1, keepdims=True))
    else:
        raise ValueError(f"norm {norm!r} is not MAX, L1 or L2")
    return np.where(divisor == 0, x, x / divisor)


@ml_op("Imputer")
def imputer(
    x: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    missing = np.isnan(x) if np.isnan(replaced) else x == replaced
    return np.where(missing, np.array(imputed_value_floats or imputed_value_int64s, x.dtype), x)


@ml_op("FeatureVectorizer")
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    tables = [x.astype(np.float32).reshape(x.shape[0] if x.ndim > 1 else 1, -1) for x in inputs]
    widths = zip(tables, inputdimensions, strict=True)
    return np.concatenate([xp.pad(x, [(0, 0), (0, width - x.shape[1])]) for x, width in widths], 1)


@ml_op("DictVectorizer")
def dict_vectorizer(
    x: dict[Any, Any], *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Array:
    """The type follows the map's values. Python floats, and an empty map, give float32."""
    example = next(iter(x.values()), 0.0)
    dtype = {str: object, np.str_: object, float: np.float32}.get(type(example), np.asarray(example).dtype)
    absent = "" if dtype is object else 0
    return np.array([[x.get(key, absent) for key in string_vocabulary or int64_vocabulary]], dtype)


_MAP_CASTS: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "TO_FLOAT": (np.float32, float),
    "TO_INT64": (np.int64, int),
    "TO_STRING": (object, lambda value: value if isinstance(value, str) else f"{value:f}"),
}


@ml_op("CastMap")
def cast_map(
    x: dict[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    dtype, cast = _MAP_CASTS[cast_to]
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    return np.array([[cast(x.get(key, "0")) for key in keys]], dtype)


@ml_op("ZipMap")
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]
