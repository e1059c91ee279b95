import numpy as np
import pytest
from gpu_cases import gpu_like
from graphs import check, normal, parse


@pytest.mark.parametrize("target", ["portable", "ampere"])
def test_padding_reads_no_index(cpu, target):
    """The indices are the middle of a longer input, whose ends are out of range."""
    text = """g (float16[1, 5, 3, 8] x, int64[4] given) => (y) {
        at = Slice(given, one, three)  rows = Gather<axis=2>(x, at)  y = Conv<pads=[1,1,1,1]>(rows, w)
    }"""
    model = parse(text, one=[1], three=[3], w=normal(2, 5, 3, 3, scale=0.1, dtype=np.float16))
    feeds = {"x": normal(1, 5, 3, 8, dtype=np.float16), "given": np.array([99, 2, 0, 99])}
    check(model, feeds, gpu_like(cpu.handle, target), atol=2e-3)
