"""Models named as hf://owner/repo/file, or hf://owner/repo@revision/file."""

import posixpath
import re
from pathlib import Path

from onnx_exec.errors import ModelError

SCHEME = "hf://"


def download(url: str) -> Path:
    """The file in the Hugging Face cache, fetched unless it is there already."""
    from huggingface_hub import hf_hub_download

    parts = re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", url)
    if not parts:
        raise ModelError(f"{url!r} does not name a file. Write hf://owner/repo/path/to/model.onnx.")
    repository, revision, filename = parts.groups()
    try:
        return Path(hf_hub_download(repository, posixpath.normpath(filename), revision=revision))
    except Exception as error:  # The hub's client passes on its HTTP library's errors, which share no base.
        raise ModelError(f"{url} cannot be downloaded. Check its name and the network. {error}") from error


def download_beside(url: str, location: str) -> Path:
    return download(f"{posixpath.dirname(url)}/{location}")
