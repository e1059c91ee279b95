"""Images with their true classes, from class folders or a list."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx_exec.errors import InputError
from onnx_exec.vision.folders import find_images, is_image_name
from onnx_exec.vision.labels import read_text


class Dataset(NamedTuple):
    paths: list[Path]
    classes: list[int]
    # If the classes are only the places of their names in sorted order: how many there are.
    sorted_classes: int | None = None


def load_dataset(source: Path, labels: Sequence[str] | None = None, images: Path | None = None) -> Dataset:
    """`source` has a folder for each class, or lists files, which lie in `images` or else beside it.

    A class is named by its label, one of that label's synonyms, or its index. Without `labels`, names
    that are not all numbers count in sorted order, as in torchvision's ImageFolder.
    """
    pairs = list(_from_folders(source) if source.is_dir() else _from_list(source, images or source.parent))
    if not pairs:
        raise InputError(f"The list {source} names no images. Give a file and its class on each line.")
    paths, names = [path for path, _ in pairs], sorted({name for _, name in pairs})
    by_order = labels is None and not all(name.isdecimal() for name in names)
    indices = dict(zip(names, range(len(names)))) if by_order else _indices(names, labels or ())
    return Dataset(paths, [indices[name] for _, name in pairs], len(names) if by_order else None)


def _from_folders(root: Path) -> Iterator[tuple[Path, str]]:
    for path in find_images(root):
        folder, *rest = path.relative_to(root).parts
        if not rest:
            raise InputError(f"{path} is in no class folder. Move it into one, or give a list of classes.")
        yield path, folder


def _from_list(source: Path, images: Path) -> Iterator[tuple[Path, str]]:
    """A table has two columns, and may have a heading. In any other file, a line's last word is the class."""
    lines, is_table = read_text(source, "list").split("\n"), source.suffix.lower() in (".csv", ".tsv")
    try:
        rows = _table_rows(lines) if is_table else [line.rsplit(maxsplit=1) for line in lines]
    except csv.Error as error:
        raise InputError(f"The list {source} is not valid CSV: {error}.") from error
    numbered = ((number, [cell.strip() for cell in row]) for number, row in enumerate(rows, 1))
    for position, (number, cells) in enumerate(entry for entry in numbered if any(entry[1])):
        if len(cells) != 2 or not all(cells):
            example = "cat.jpg,281" if is_table else "cat.jpg 281"
            raise InputError(f"Line {number} of {source} is not a file and its class, like {example!r}.")
        path = images / cells[0]
        is_heading = is_table and position == 0 and not (is_image_name(path) or path.exists())
        if not is_heading:
            yield path, cells[1]


def _table_rows(lines: list[str]) -> list[list[str]]:
    """The separator that gives the most rows two cells wins. Commas come last, since labels hold them."""
    readings = (list(csv.reader(lines, delimiter=separator)) for separator in "\t;,")
    return max(readings, key=lambda rows: sum(len(row) == 2 for row in rows))


def _indices(names: list[str], labels: Sequence[str]) -> dict[str, int]:
    whole, partly = defaultdict(set), defaultdict(set)
    for index, label in enumerate(labels):
        whole[_plain(label)].add(index)
        # ImageNet's lists have lines like "n01440764 tench, Tinca tinca".
        first, _, rest = label.partition(" ")
        has_id = first[1:].isdecimal()
        for synonym in [first, *rest.split(",")] if has_id else label.split(","):
            partly[_plain(synonym)].add(index)

    def index_of(name: str) -> int:
        found = (
            whole.get(_plain(name)) or partly.get(_plain(name)) or ({int(name)} if name.isdecimal() else ())
        )
        if len(found) != 1:
            fault = f"fits the labels of classes {sorted(found)}" if found else "is not among the labels"
            raise InputError(f"The class {name!r} {fault}. Name it by its whole label, or by its index.")
        return min(found)

    return {name: index_of(name) for name in names}


def _plain(name: str) -> str:
    return name.replace("_", " ").strip().casefold()
