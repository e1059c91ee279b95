"""How far one result is from another."""

import math
from typing import Any

import numpy as np

# Relative L2 errors that rounding alone stays under, in real networks.
TOLERANCES = {None: 1e-4, "fp16": 2e-2, "bf16": 6e-2}


def relative_error(got: Any, want: Any) -> float:
    """The L2 norm of the difference over that of `want`, and the worst of these in a sequence or a map.

    It is infinite where shapes, strings, NaNs or infinities do not match.
    """
    if isinstance(want, dict):
        if not isinstance(got, dict) or got.keys() != want.keys():
            return math.inf
        return relative_error(np.array([got[key] for key in want]), np.array(list(want.values())))
    if isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            return math.inf
        return max(map(relative_error, got, want), default=0.0)
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape or "O" in (got.dtype.kind, want.dtype.kind) or want.dtype.kind == "U":
        return 0.0 if np.array_equal(got, want) else math.inf
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    got, want = got.astype(wide), want.astype(wide)
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    difference, size = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
    return float(difference / size if size else difference)
