from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

from benchmarks import pages
from benchmarks.cpu import measure, report
from benchmarks.cpu.sections import SECTIONS

MACHINE = {"cpu": "A CPU", "cores": 2, "versions": {"pocl": "3.1"}, "engines": ["openvino"]}


def took(milliseconds, error=0.0):
    return {"error": error, "tolerance": 1e-4, "blocks": [[milliseconds / 1e3]]}


def render(section, **rows):
    return report.render(section, {"machine": MACHINE, "rows": rows})


def test_every_block_has_one_vote():
    assert measure.median_seconds({"blocks": [[1] * 100, [2, 3, 50], [4]]}) == 3


def test_the_mean_is_geometric_and_against_each_row_s_faster_peer():
    text = render(
        "batch16",
        a={"onnxruntime": took(8), "openvino": took(9), "pocl": took(1)},
        b={"onnxruntime": took(9), "openvino": took(1), "pocl": took(2)},
    )
    assert "| a | 8.00 | 9.00 | 1.00 | 8.00x |" in text
    assert "| Geometric mean |  |  |  | **2.00x** |" in text
    assert "A CPU, 2 cores; pocl 3.1" in text


def test_a_wrong_output_marks_its_figures_and_the_mean():
    text = render("batch16", a={"onnxruntime": took(2), "pocl": took(1, error=0.5)})
    assert "| a | 2.00 | n/a | 1.00† | 2.00x† |" in text
    assert "**2.00x†**" in text and "its error is 5.0e-01" in text


def test_a_failure_leaves_no_mean():
    peer = {"onnxruntime": took(2)}
    text = render("batch16", a=peer | {"pocl": took(1)}, b=peer | {"pocl": {"failure": "BuildError: no"}})
    assert "| b | 2.00 | n/a | failed | n/a |" in text
    assert "**n/a**" in text and "BuildError: no" in text


def test_every_output_of_every_feed_is_checked():
    case, x = measure.Case("", "", []), np.ones(4)
    want, got = [[x, x], [x, x]], [[x, x], [x, x * 1.01]]
    assert not measure.is_right(case.check("pocl", got, want))
    assert measure.is_right(case.check("pocl:fp16", got, want))


def test_engines_take_turns(monkeypatch):
    order = []

    class Engine(str):
        def submit(self, *_):
            order.append(self)
            future = Future()
            future.set_result([0.01])
            return future

    monkeypatch.setattr(measure.worker, "settle", lambda: None)
    row = {"a": {}, "b": {}, "c": {}, "x": {"failure": ""}}
    measure.alternate({name: Engine(name) for name in row}, row)
    assert "".join(order).startswith("abc" + "bca" + "cab")
    assert len(row["a"]["blocks"]) == measure.ROUNDS


def test_only_the_marked_place_is_rewritten(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("one\n<!-- a -->\nold\n<!-- /a -->\ntwo\n<!-- ab -->\nkept\n<!-- /ab -->\n")
    for _ in range(2):
        pages.rewrite(page, "a", r"new \1")
    assert page.read_text() == "one\n<!-- a -->\nnew \\1\n<!-- /a -->\ntwo\n<!-- ab -->\nkept\n<!-- /ab -->\n"
    with pytest.raises(ValueError, match="<!-- c -->"):
        pages.rewrite(page, "c", "")


def test_every_section_has_columns_and_a_place_on_the_page():
    page = (Path(__file__).parents[1] / "docs/performance.md").read_text(encoding="utf-8")
    assert report.COLUMNS.keys() == SECTIONS.keys()
    assert all(f"<!-- {name} -->" in page and f"<!-- /{name} -->" in page for name in SECTIONS)
