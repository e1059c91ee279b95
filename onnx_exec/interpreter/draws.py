"""Where the random operators get their numbers."""

import zlib
from typing import Any

import numpy as np

from onnx_exec.ir.graph import Node


class Draws:
    """One generator per node, which goes on from call to call.

    With a `seed`, a node's stream depends only on that and on the name of its output, so a model and
    its converted form draw alike.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed
        self._generators: dict[Node, np.random.Generator] = {}

    def __call__(self, node: Node, seed: float | None) -> np.random.Generator:
        if node not in self._generators:
            entropy: Any = None
            if seed is not None and 0 <= seed < 2**32 and seed == int(seed):
                # ONNX's Dropout tests expect the Mersenne Twister's stream for a whole seed.
                entropy = np.random.MT19937()
                entropy.state = np.random.RandomState(int(seed)).get_state(legacy=False)
            elif seed is not None:
                entropy = [int(np.float64(seed).view(np.uint64))]
            elif self.seed is not None:
                entropy = [self.seed, zlib.crc32(node.output.name.encode())]
            self._generators[node] = np.random.default_rng(entropy)
        return self._generators[node]
