"""Markdown tables, and the marked places in a page that hold them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is set to the left, and the others to the right."""
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def rewrite(page: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- /NAME -->`."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    marked = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    new, count = marked.subn(lambda _: f"{start}\n{text}\n{end}", page.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{page} must hold {start} and {end} exactly once.")
    page.write_text(new, encoding="utf-8")
