import time
from typing import Any

from onnx_exec.interpreter.draws import Draws
from onnx_exec.interpreter.walk import Interpreter, read
from onnx_exec.runtime.profile import ProfiledStep


class Executor:
    device_bytes = 0

    def __init__(self, graph: Any, device: Any, options: Any) -> None:
        self.graph, self.interpreter = graph, Interpreter(Draws(options.seed))

    def run(self, env: Any, profile: Any = None, on_device: bool = False) -> list[Any]:
        for node in self.graph.nodes:
            start = time.perf_counter()
            self.interpreter.evaluate(node, env)
            if profile is not None:
                profile.append(ProfiledStep((node.op,), "numpy", time.perf_counter() - start, (node.name,)))
        return [read(env, value) for value in self.graph.outputs]
