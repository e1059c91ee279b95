import numpy as np
from graphs import normal
from node_lists import assert_refused, check_nodes

HEADS = {"q": normal(2, 4, 3, 8), "k": normal(2, 2, 5, 8), "v": normal(2, 2, 5, 6)}


def test_grouped_heads_with_masks_per_head(device):
    nodes = "a = Attention<softcap=2.0>(q, k, v, bias) b = Attention<is_causal=1, scale=0.5>(q, k, v, keep)"
    masks = {"bias": normal(2, 4, 3, 5), "keep": (normal(3, 5) > 0) | (np.arange(5) == 0)}
    check_nodes(nodes, HEADS | masks, device, opset=23)


def test_a_query_with_no_key_gives_zeros(device):
    keep = np.zeros((3, 5), bool)
    keep[1, 2] = True
    want = np.zeros((2, 4, 3, 6), np.float32)
    want[:, :, 1] = np.repeat(HEADS["v"][:, :, 2], 2, 1)
    check_nodes("y = Attention(q, k, v, keep)", HEADS | {"keep": keep}, device, [want], opset=23)


def test_a_mask_does_not_hide_nan(device):
    q = normal(1, 2, 5, 8)
    q[0, 1, 3, 2] = np.nan
    check_nodes(
        "y = Attention<is_causal=1>(q, k, k)", {"q": q, "k": normal(1, 2, 5, 8, seed=1)}, device, opset=23
    )


def test_float16_scores_do_not_overflow(device):
    x = np.array([[[[300, 300], [-300, -300]]]], np.float16)
    check_nodes("y = Attention(x, x, x)", {"x": x}, device, [x], opset=23)


def test_heads_must_share_evenly():
    assert_refused("2 query heads cannot share 4", "y = Attention(k, q, q)", HEADS, opset=23)
