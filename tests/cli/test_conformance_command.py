import json

import pytest
from typer.testing import CliRunner

from onnx_exec.cli import app


def call(*arguments):
    return CliRunner().invoke(app, ["conformance", "--device", "numpy", *arguments])


def test_json_has_totals_and_every_case():
    result = call("--kind", "simple", "--filter", "sequence", "--sample", "3", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert report["totals"] == {"simple": {"cases": 3, "passed": 3, "failed": 0, "on_device": 0}}
    assert [case["name"][:13] for case in report["results"]] == ["test_sequence"] * 3


def test_a_failure_is_listed_with_its_reason():
    result = call("--filter", "^test_(bernoulli_seed|abs)$")
    assert result.exit_code == 1
    assert "FAILED test_bernoulli_seed: AssertionError: Not equal to tolerance" in result.stdout
    assert result.stdout.splitlines()[-1].split() == ["node", "2", "1", "1", "0"]


@pytest.mark.parametrize("wrong", [["--filter", "("], ["--filter", "no such case"], ["--kind", "unit"]])
def test_a_wrong_call(wrong):
    assert call("--kind", "simple", *wrong).exit_code == 2
