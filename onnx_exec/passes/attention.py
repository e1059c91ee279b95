"""The Attention operator of opset 23, recovered from softmax(q k * scale + mask) v."""

from onnx_exec.ir import dtypes
from onnx_exec.ir.graph import Dim, Node, Value
from onnx_exec.passes.fusions import factors
from onnx_exec.passes.rewriting import Editor, Replacement, required, rule


def _unscaled(value: Value, editor: Editor) -> tuple[Value, float]:
    node = editor.private(value, "Mul", "Div")
    tensors, number = factors(node, editor) if node else ([], 1)
    return (tensors[0], number) if len(tensors) == 1 else (value, 1)


def _equal(*sizes: Dim) -> bool:
    return sizes[0] is not None and len(set(sizes)) == 1


def _shapes_fit(q: Value, keys: Value, v: Value, mask: Value | None) -> bool:
    """The operator broadcasts less freely than MatMul and Add do. `keys` are transposed."""
    shapes = [x.shape for x in (q, keys, v) if x.shape is not None and len(x.shape) == 4]
    if len(shapes) < 3 or not all(_equal(*(shape[axis] for shape in shapes)) for axis in (0, 1)):
        return False
    if mask is None:
        return True
    if mask.shape is None or not 2 <= len(mask.shape) <= 4:
        return False
    scores = (*shapes[0][:3], shapes[1][3])
    axes = range(-len(mask.shape), 0)
    return all(
        _equal(mask.shape[axis], scores[axis]) or (axis < -2 and mask.shape[axis] == 1) for axis in axes
    )


@rule("MatMul")
def recover_attention(node: Node, editor: Editor) -> Replacement:
    softmax = editor.private(node.inputs[0], "Softmax") if node.opset >= 23 else None
    if softmax is None or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    if node.output.dtype not in (dtypes.FLOAT32, dtypes.FLOAT16):
        return None
    masking = editor.private(softmax.inputs[0], "Add")
    scores, mask = (required(masking), masking.inputs[1]) if masking else (required(softmax), None)
    scores, scale = _unscaled(scores, editor)
    if (product := editor.private(scores, "MatMul")) is None:
        return None
    (q, q_scale), (keys, key_scale) = (_unscaled(required(product, n), editor) for n in (0, 1))
    scale *= q_scale * key_scale
    if not scale > 0 or not _shapes_fit(q, keys, required(node, 1), mask):
        return None
    k = editor.add("Transpose", keys, perm=[0, 1, 3, 2])
    return editor.add("Attention", q, k, node.inputs[1], *([mask] if mask else []), scale=scale)
