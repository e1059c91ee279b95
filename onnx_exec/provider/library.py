"""A shared library with no code in it, so that onnxruntime can load a provider that is written in Python.

onnxruntime takes a provider only as a file whose symbols it looks up. An ELF symbol may be absolute,
so the file can simply state the addresses of callbacks in this process. No compiler is needed.
"""

import struct
from collections.abc import Mapping
from itertools import accumulate

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC_ENTRY = struct.Struct("<QQ")

_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_READ_WRITE, _GLOBAL_FUNCTION, _SHN_ABS = 6, 0x12, 0xFFF1
_SEGMENTS, _DYNAMIC_ENTRIES = 3, 6
_LARGEST_PAGE = 0x10000


def absolute_symbols(addresses: Mapping[str, int]) -> bytes:
    """A 64-bit little-endian ELF library, for this process's processor, that defines these symbols."""
    count = len(addresses)
    names = b"\0" + b"".join(name.encode() + b"\0" for name in addresses)
    name_offsets = accumulate((len(name) + 1 for name in addresses), initial=1)
    symbols = bytes(_SYMBOL.size) + b"".join(
        _SYMBOL.pack(offset, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        for offset, address in zip(name_offsets, addresses.values())
    )
    # One bucket, whose chain runs from the last symbol down to the first.
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))

    dynamic_at = _HEADER.size + _SEGMENTS * _SEGMENT.size
    dynamic_size = _DYNAMIC_ENTRIES * _DYNAMIC_ENTRY.size
    sizes = dynamic_at + dynamic_size, len(symbols), len(hashes), len(names)
    symbols_at, hashes_at, names_at, end = accumulate(sizes)
    dynamic = {
        _DT_HASH: hashes_at,
        _DT_STRTAB: names_at,
        _DT_SYMTAB: symbols_at,
        _DT_STRSZ: len(names),
        _DT_SYMENT: _SYMBOL.size,
        _DT_NULL: 0,
    }
    parts = [
        _header(),
        _segment(_PT_LOAD, 0, end, _LARGEST_PAGE),
        _segment(_PT_DYNAMIC, dynamic_at, dynamic_size, 8),
        # Without this one, the loader would make the stack executable.
        _segment(_PT_GNU_STACK, 0, 0, 16),
        *(_DYNAMIC_ENTRY.pack(*entry) for entry in dynamic.items()),
    ]
    return b"".join([*parts, symbols, hashes, names])


def _header() -> bytes:
    with open("/proc/self/exe", "rb") as interpreter:
        identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(interpreter.read(_HEADER.size))
    entry, segments_at, sections_at = 0, _HEADER.size, 0
    tables = _HEADER.size, _SEGMENT.size, _SEGMENTS, 0, 0, 0
    return _HEADER.pack(identity, _ET_DYN, machine, version, entry, segments_at, sections_at, flags, *tables)


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
