"""Strings, which are object arrays of `str`, and n-gram counts."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from onnx_exec.kernels.arrays import Array
from onnx_exec.kernels.ops.registry import op


@op("StringConcat", 20)
def string_concat(a: Array, b: Array) -> Array:
    return np.asarray(np.add(a, b), object)


@op("StringSplit", 20)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    pieces = [text.split(delimiter or None, maxsplit) for text in x.flat]
    counts = np.array([len(row) for row in pieces], np.int64)
    width = counts.max(initial=0)
    padded = np.array([row + [""] * (width - len(row)) for row in pieces], object)
    return padded.reshape(*x.shape, width), counts.reshape(x.shape)


@op("RegexFullMatch", 20)
def regex_full_match(x: Array, *, pattern: str) -> Array:
    """Python's `re` stands in for RE2, whose `\\w`, `\\d` and `\\s` are ASCII."""
    compiled = re.compile(pattern, re.ASCII)
    return np.array([compiled.fullmatch(text) is not None for text in x.flat], bool).reshape(x.shape)


@op("StringNormalizer", 10)
def string_normalizer(
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case follows Unicode's rules, whatever the locale."""
    if x.shape[:-1] not in ((), (1,)):
        raise ValueError("the input must have shape [C] or [1, C]")
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    change, compared = changes[case_change_action], changes["NONE" if is_case_sensitive else "LOWER"]
    stops = set(map(compared, stopwords))
    words = [change(word) for word in x.flat if compared(word) not in stops]
    return np.array(words or [""], object).reshape(*x.shape[:-1], -1)


@op("TfIdfVectorizer", 9)
def tf_idf_vectorizer(
    x: Array,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    pool = pool_strings or pool_int64s
    grams = [
        tuple(pool[start : start + length])
        for length, (first, end) in enumerate(pairwise([*ngram_counts, len(pool)]), 1)
        for start in range(first, end, length)
    ]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    rows = np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
    for row, tokens in zip(counts, rows):
        for length in range(min_gram_length, max_gram_length + 1):
            for stride in range(1, 2 if length == 1 else max_skip_count + 2):
                found = zip(*(tokens[n * stride :] for n in range(length)))
                np.add.at(row, [columns[gram] for gram in found if gram in columns], 1)
    scales = np.ones(counts.shape[1], np.float32)
    scales[list(ngram_indexes)] = weights or 1
    result = {"TF": counts, "IDF": np.minimum(counts, 1) * scales, "TFIDF": counts * scales}[mode]
    return result.reshape(*x.shape[:-1], counts.shape[1])
