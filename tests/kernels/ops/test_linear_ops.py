import numpy as np
import pytest
from graphs import normal
from node_lists import assert_refused, check_nodes

EQUATIONS = {
    "bij,bjk->bki": ("cube", "wide"),
    "...ij,jk": ("cube", "square"),
    "...j,...j->...": ("cube", "square"),
    "bii->b": ("cube",),
    "iji->ji": ("tall",),
    "ij,kl->ljk": ("square", "square"),
    "ij,ij->ij": ("square", "row"),
    "ij,ij->": ("square", "row"),
    "bij,jk,bkl->il": ("cube", "square", "wide"),
    "aB": ("row",),
}


def test_einsum_agrees_with_numpy(device):
    shapes = {"cube": (2, 3, 3), "wide": (2, 3, 4), "square": (3, 3), "tall": (3, 2, 3), "row": (1, 3)}
    feeds = {name: normal(*shape) for name, shape in shapes.items()}
    nodes = " ".join(
        f'y{n} = Einsum<equation="{equation}">({", ".join(names)})'
        for n, (equation, names) in enumerate(EQUATIONS.items())
    )
    want = [np.einsum(equation, *map(feeds.get, names)) for equation, names in EQUATIONS.items()]
    check_nodes(nodes, feeds, device, want)


def test_gemm_ignores_c_when_beta_is_zero(device):
    a = normal(2, 3)
    nodes = "y = Gemm<beta=0.0, alpha=2.0, transB=1>(a, a, c)"
    check_nodes(nodes, {"a": a}, device, [2 * a @ a.T], c=np.float32("nan"))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ('y = Einsum<equation="ijk">(x)', "does not fit"),
        ('y = Einsum<equation="ij,jk">(x)', "2 terms"),
        ('y = Einsum<equation="ij->k">(x)', "no input has"),
        ('y = Einsum<equation="ii">(x)', "labelled i"),
        ('y = Einsum<equation="i1">(x)', "letters"),
        ("y = Gemm<transB=1>(x, x, c)", "does not broadcast"),
    ],
)
def test_refusals(nodes, message):
    assert_refused(message, nodes, {"x": normal(2, 3)}, c=normal(3, 2, 2))
