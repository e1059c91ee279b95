"""Builds a model node by node, with onnxruntime's values for each of several calls at hand."""

from dataclasses import dataclass

import numpy as np
from graphs import reference_session
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

CALLS = 4
MAX_ELEMENTS = 60_000
MAX_MAGNITUDE = 200
REFUSALS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)


class Unfit(Exception):
    """The operator that was drawn does not suit its input."""


def need(condition):
    if not condition:
        raise Unfit


def fixed(size):
    """A size is a tuple, with one number for each call."""
    return (size,) * CALLS


def number(size):
    need(len(set(size)) == 1)
    return size[0]


@dataclass(eq=False)
class Known:
    name: str
    arrays: list
    # Whether every engine gets the same bits, so that comparing the elements is safe.
    exact: bool = False
    # The largest magnitude on the way here, and whether halves were, which together bound the rounding.
    largest: float = 1.0
    through_halves: bool = False

    @property
    def shape(self):
        return list(zip(*(array.shape for array in self.arrays)))

    @property
    def rank(self):
        return self.arrays[0].ndim

    def declared(self, named=False):
        shape = [s[0] if len(set(s)) == 1 else "_".join(map(str, ("n", *s))) for s in self.shape]
        kind = helper.np_dtype_to_tensor_dtype(self.arrays[0].dtype)
        return helper.make_tensor_value_info(self.name, kind, shape if named else [None] * self.rank)


def make_model(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class Builder:
    def __init__(self, random):
        self.random, self.numbers = random, np.random.default_rng(random.getrandbits(32))
        self.nodes, self.inputs, self.weights, self.outputs = [], [], [], []
        self.count, self.float = 0, np.float32

    def chance(self, probability):
        return self.random.random() < probability

    def _known(self, stem, arrays, exact):
        self.count += 1
        need(all(array.size <= MAX_ELEMENTS for array in arrays))
        return Known(f"{stem}{self.count}", arrays, exact)

    def _floats(self, shape):
        """Multiples of 1/32, which every precision holds exactly."""
        need(np.prod(shape) <= MAX_ELEMENTS)
        return np.asarray(self.numbers.integers(-64, 65, shape) / 32, self.float)

    def feed(self, arrays):
        self.inputs.append(self._known("x", [np.asarray(array) for array in arrays], True))
        return self.inputs[-1]

    def input(self, shape):
        return self.feed([self._floats([size[call] for size in shape]) for call in range(CALLS)])

    def constant(self, array):
        self.weights.append(self._known("w", [np.asarray(array)] * CALLS, True))
        return self.weights[-1]

    def weight(self, *shape, terms=1):
        """Scaled so that a sum of so many products stays near 1."""
        return self.constant(self._floats(shape) / self.float(2 ** round(np.log2(terms or 1) / 2)))

    def node(self, op, *inputs, outputs=1, exact=False, scaled_next=False, **attributes):
        """Numbers and lists become constants. `exact` says that the operator never rounds.

        `scaled_next` exempts a result from the bound on magnitudes, and from widening the tolerance.
        """
        inputs = [x if x is None or isinstance(x, Known) else self.constant(x) for x in inputs]
        given = list(dict.fromkeys(filter(None, inputs)))
        names = [f"y{n}" for n in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, **attributes)
        alone = make_model(
            [node], [x.declared() for x in given], [*map(helper.make_empty_tensor_value_info, names)]
        )
        try:
            oracle = reference_session(alone)
            calls = [oracle.run(None, {x.name: x.arrays[call] for x in given}) for call in range(CALLS)]
        except REFUSALS as refusal:
            raise Unfit from refusal
        exact = exact and all(x.exact for x in given)
        results = [self._known("v", list(arrays), exact) for arrays in zip(*calls)]
        floats = [array for call in calls for array in call if array.dtype.kind == "f"]
        magnitudes = [float(abs(array).max(initial=0)) for array in floats if not scaled_next]
        need(all(magnitude < MAX_MAGNITUDE for magnitude in magnitudes))
        need(self.allows_empty or all(array.size for array in floats))
        for result in results:
            result.largest = max(magnitudes + [x.largest for x in given])
            result.through_halves = self.float is np.float16 or any(x.through_halves for x in given)
        node.output[:] = [result.name for result in results]
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def model(self):
        """The model without what its outputs do not need, and the feeds and the outputs of each call."""
        needed, nodes = {x.name for x in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.insert(0, node)
        inputs = [x for x in self.inputs if x.name in needed]
        weights = [numpy_helper.from_array(w.arrays[0], w.name) for w in self.weights if w.name in needed]
        model = make_model(
            nodes, [x.declared(named=True) for x in inputs], [x.declared() for x in self.outputs], weights
        )
        return model, [
            ({x.name: x.arrays[call] for x in inputs}, [x.arrays[call] for x in self.outputs])
            for call in range(CALLS)
        ]
