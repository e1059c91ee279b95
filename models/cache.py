"""The folder outside git that holds the models, and the downloads that fill it."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

Recipe = Callable[[Path], None]
"""Writes a file at the given path. Anything it writes beside that file is kept too."""


class Unavailable(RuntimeError):
    """A recipe needs the network or PyTorch, and this machine lacks it. Tests skip on this error."""


def cached(file_name: str, recipe: Recipe) -> Path:
    """Return the cached file, making it first if need be. Its folder appears complete or not at all."""
    root = Path(os.environ.get("ONNX_EXEC_MODELS_DIR") or platformdirs.user_cache_dir("onnx_exec_models"))
    path = root.absolute() / Path(file_name).stem / file_name
    if path.exists():
        return path
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as scratch:
        folder = Path(scratch).absolute() / path.stem
        folder.mkdir()
        recipe(folder / file_name)
        try:
            folder.rename(path.parent)
        except OSError:
            if not path.exists():  # Otherwise another process finished first.
                raise
    return path


def hub_file(repository: str, file_name: str) -> Path:
    """Download one file from Hugging Face, into its own cache."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, file_name))
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise Unavailable(f"cannot download {file_name} from Hugging Face's {repository}: {error}") from error


def from_hub(repository: str, file_name: str) -> Recipe:
    """A recipe that copies a file from Hugging Face."""

    def recipe(path: Path) -> None:
        shutil.copyfile(hub_file(repository, file_name), path)

    return recipe


def from_wheel(package: str, version: str, member: str) -> Recipe:
    """A recipe that takes one file out of a wheel. The wheel is neither installed nor run."""

    def download(path: Path) -> None:
        # One fixed platform gives every machine the same bytes.
        command = [
            sys.executable,
            "-m",
            "pip",
            "download",
            f"{package}=={version}",
            "--dest",
            str(path.parent),
        ]
        command += ["--no-deps", "--only-binary=:all:", "--python-version=3.11", "--retries=1"]
        command += ["--platform=manylinux2014_x86_64", "--platform=manylinux_2_28_x86_64"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise Unavailable(f"cannot download the wheel of {package} {version}: {result.stderr.strip()}")
        (wheel,) = path.parent.glob("*.whl")
        wheel.rename(path)

    def recipe(path: Path) -> None:
        with zipfile.ZipFile(cached(f"{package}-{version}.zip", download)) as wheel:
            path.write_bytes(wheel.read(member))

    return recipe
