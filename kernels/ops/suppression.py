"""NonMaxSuppression, on the host."""

import numpy as np

from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op


def _survivors(low: Array, high: Array, candidates: Array, limit: int, threshold: float) -> list[int]:
    """Greedy selection among `candidates`, which come best first."""
    kept: list[int] = []
    while len(candidates) and len(kept) < limit:
        best, rest = candidates[0], candidates[1:]
        kept.append(best)
        overlap = np.maximum(np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest]), 0).prod(1)
        union = (high[best] - low[best]).prod() + (high[rest] - low[rest]).prod(1) - overlap
        # Boxes without area give NaN, and are kept.
        candidates = rest[~(overlap / union > threshold)]
    return kept


@op("NonMaxSuppression", 10)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    limit: Array = None,
    iou_threshold: Array = None,
    score_threshold: Array = None,
    *,
    center_point_box: int = 0,
) -> Array:
    boxes, scores = np.asarray(boxes), np.asarray(scores)
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError("boxes must be [batch, boxes, 4], and scores [batch, classes, boxes]")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    most, threshold = (0 if given is None else given.item() for given in (limit, iou_threshold))
    eligible = np.ones_like(scores, bool) if score_threshold is None else scores > score_threshold.item()
    selected = []
    for image, label in np.argwhere(eligible.any(2)):
        candidates = np.flatnonzero(eligible[image, label])
        candidates = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _survivors(low[image], high[image], candidates, most, threshold)
        selected += [(image, label, box) for box in kept]
    return np.array(selected, np.int64).reshape(-1, 3)
