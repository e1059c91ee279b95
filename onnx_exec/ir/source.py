"""A function that a user wrote in OpenCL C."""

import hashlib
import re
from dataclasses import dataclass

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
_BRACKETS = re.compile(r"\([^(){}\[\]]*\)|\{[^(){}\[\]]*\}|\[[^(){}\[\]]*\]")
_NOT_NAMES = {"__attribute__", "struct", "union", "enum"}


@dataclass(frozen=True)
class Source:
    """`text` defines the function `name`. Sources share a program, so their own names bear a suffix."""

    name: str
    text: str

    @staticmethod
    def isolated(name: str, text: str) -> "Source":
        names = _defined_names(text)
        if name not in names:
            raise ValueError(f"the source defines no function {name!r}")
        suffix = "_" + hashlib.sha256(text.encode()).hexdigest()[:8]
        # After `.` or `->`, the same word is a member or a vector's component.
        uses = rf"(?<![\w.])(?<!->)(?:{'|'.join(names)})\b"
        return Source(name + suffix, re.sub(uses, lambda use: use[0] + suffix, text))


def _defined_names(text: str) -> set[str]:
    """The macros, and the functions, constants and types at the top level."""
    text = _COMMENT.sub(" ", text)
    macros = re.findall(r"^\s*#\s*define\s+(\w+)", text, re.MULTILINE)
    # Each bracketed part, innermost first, becomes an @.
    outline, found = _DIRECTIVE.sub("", text), 1
    while found:
        outline, found = _BRACKETS.subn("@", outline)
    declared = re.findall(r"\b([A-Za-z_]\w*)\s*[@;,({]", re.sub(r"=[^;,]*", "", outline))
    return {*macros, *declared} - _NOT_NAMES
