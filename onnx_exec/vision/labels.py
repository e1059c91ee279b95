"""The names of a classifier's classes."""

import json
import os
from pathlib import Path
from typing import Any

from onnx_exec.errors import InputError


def read_text(path: Path, what: str) -> str:
    """UTF-8, with or without a byte-order mark. `what` names the file in a refusal."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except OSError as error:
        raise InputError(f"The {what} {path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"The {what} {path} is not UTF-8 text. Save the file as UTF-8.") from error
    return text


def load_labels(path: str | os.PathLike[str]) -> list[str]:
    """One label a line. A .json file holds a list, a map from index to label, or that under "id2label"."""
    path = Path(path)
    text = read_text(path, "label file")
    try:
        if path.suffix.lower() == ".json":
            return _from_json(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"The labels {path} are not a JSON list, or a map from 0, 1, ... to labels: {error}"
        ) from error
    return [line.strip() for line in text.split("\n") if line.strip()]


def _from_json(content: Any) -> list[str]:
    if isinstance(content, dict):
        content = content.get("id2label", content)
    if isinstance(content, dict):
        indices = list(map(str, range(len(content))))
        if missing := [index for index in indices if index not in content]:
            raise ValueError(f"it has {len(content)} entries, but none for class {missing[0]}")
        content = [content[index] for index in indices]
    if not isinstance(content, list):
        raise ValueError(f"found {type(content).__name__}")
    if None in content:
        raise ValueError(f"the label of class {content.index(None)} is null")
    # Keras's imagenet_class_index.json pairs each label with its WordNet id.
    return [" ".join(map(str, label)) if isinstance(label, list) else str(label) for label in content]
