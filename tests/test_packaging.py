"""The wheel holds every source file, under one top-level name."""

import configparser
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INSTALLED_AS = {
    "onnx_exec": "onnx_exec",
    "kernels": "onnx_exec/kernels",
    "converters": "onnx_exec/converters",
}
NEW_FILES = ["onnx_exec/new/__init__.py", "kernels/new/nested/code.cl", "converters/new/nested/reader.py"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy to build in, with subpackages that pyproject.toml has never heard of."""
    copy = tmp_path_factory.mktemp("source")
    for folder in [*INSTALLED_AS, "models", "tests"]:
        shutil.copytree(
            ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for path in ROOT.iterdir():
        if path.is_file():
            shutil.copy(path, copy)
    for name in NEW_FILES:
        (copy / name).parent.mkdir(parents=True)
        (copy / name).touch()
    return copy


@pytest.fixture(scope="module", params=[["--wheel"], []], ids=["from_checkout", "from_sdist"])
def wheel(request, source, tmp_path_factory):
    output = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", output, *request.param]
    subprocess.run(command, cwd=source, check=True)
    (path,) = output.glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_wheel_holds_the_source_files_and_nothing_else(source, wheel):
    expected = [
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for folder, package in INSTALLED_AS.items()
        for path in (source / folder).rglob("*")
        if path.is_file() and not path.name.startswith(".")
    ]
    installed = [name for name in wheel.namelist() if ".dist-info/" not in name]
    assert sorted(installed) == sorted(expected)
    assert "onnx_exec/py.typed" in installed


def test_onnx_exec_is_the_only_top_level_name(wheel):
    names = {name.split("/")[0] for name in wheel.namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"onnx_exec"}


def test_wheel_installs_the_command(wheel):
    (name,) = [name for name in wheel.namelist() if name.endswith("entry_points.txt")]
    entry_points = configparser.ConfigParser()
    entry_points.read_string(wheel.read(name).decode())
    assert dict(entry_points["console_scripts"]) == {"onnx-exec": "onnx_exec.cli:main"}


@pytest.mark.parametrize("folder", ["kernels", "converters"])
def test_mapped_folders_shadow_nothing_from_the_repository_root(folder):
    assert not (ROOT / folder / "__init__.py").exists()
