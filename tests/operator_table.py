"""Writes docs/operators.md. Run it as `python tests/operator_table.py`.

An operator's engines are found by tracing every node of ONNX's suite, and `operator_probes` for the rest.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from operator_probes import probes

from onnx_exec import conformance
from onnx_exec.converters.load import load_model
from onnx_exec.converters.onnx_schemas import NEWEST_OPSETS
from onnx_exec.interpreter.draws import Draws
from onnx_exec.interpreter.walk import Interpreter
from onnx_exec.ir.sizes import Untraceable
from onnx_exec.ir.tensor import NeedsValue, Tensor, ancestry
from onnx_exec.kernels.ops.registry import OPERATORS, lookup
from onnx_exec.passes.gradient import attach_forward_graphs

PAGE = Path(__file__).parents[1] / "docs/operators.md"
INTRODUCTION = """# Operators

`python tests/operator_table.py` generates this page, for onnx {version}.

**Opsets** are the versions of the operator's definition that a model may use. Each holds until the next.

**Engines** come from tracing every node of ONNX's test suite, and an example of each operator that it lacks.

| Engines | Meaning |
|---|---|
| both | Every example traces, so it is compiled for OpenCL or worked out while the plan is built |
| both, in part | Some forms trace, and the others run on the host |
| NumPy | It runs on the host, on every device |

Strings, and element types that a device lacks, stay on the host whatever the operator.
`onnx-exec profile` shows where each node of a model runs. See also [conformance](conformance.md) and
[custom operators](custom-operators.md).
"""


def traces(node, env):
    """Whether the node traces, given the values of those inputs that it reads as parameters."""

    def stand_in(x):
        if isinstance(x, list):
            return [stand_in(item) for item in x]
        if not isinstance(x, np.ndarray):
            return x
        return Tensor("input", [], x.dtype, x.shape)

    traced = {value: stand_in(env[value]) for value in node.reads() if value.const is None}
    while True:
        try:
            Interpreter().evaluate(node, dict(traced))
            return True
        except NeedsValue as need:
            sources = {id(tensor) for tensor in ancestry([need.tensor])}
            wanted = {value: env[value] for value, x in traced.items() if id(x) in sources}
            if not wanted:
                return False
            traced.update(wanted)
        except Untraceable:
            return False


def examples():
    for case in conformance.cases(["node", "simple"]):
        if "_expanded" not in case.name:
            model, data_sets = conformance.load(case)
            yield model, data_sets[0][0]
    yield from probes()


def is_numeric(x):
    return not isinstance(x, dict) and getattr(x, "dtype", None) != np.dtype(object)


def survey():
    """For each operator, the set of answers to whether an example traces."""
    answers = defaultdict(set)
    for proto, inputs in examples():
        graph = load_model(proto).graph
        attach_forward_graphs(graph)
        required = [value for value in graph.inputs if value not in graph.defaults]
        env = {value: np.asarray(x) if isinstance(x, np.generic) else x for value, x in zip(required, inputs)}
        env.update(graph.defaults)
        for node in graph.nodes:
            Interpreter(Draws(0)).evaluate(node, env)
            seen = answers[node.domain, node.op]
            if all(is_numeric(env.get(value, value.const)) for value in [*node.reads(), *node.writes()]):
                seen.add(traces(node, env))
    return answers


def opsets():
    found = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        is_function = schema.has_function or schema.has_context_dependent_function
        if (
            is_function
            or schema.name == "Constant"
            or lookup(schema.domain, schema.name, schema.since_version)
        ):
            found[schema.domain, schema.name].add(schema.since_version)
    for key, forms in OPERATORS.items():
        if key not in found:
            found[key] = {form.since for form in forms}
    return found


def render():
    answers = survey()
    # The importer turns it into a value.
    answers["", "Constant"] = {True}
    lines, section = [INTRODUCTION.format(version=".".join(onnx.__version__.split(".")[:2])).rstrip()], None
    for (domain, name), versions in sorted(opsets().items()):
        assert (domain, name) in answers, f"{name} needs an example in operator_probes.py"
        if domain != section:
            section, limit = domain, f", to opset {NEWEST_OPSETS[domain]}" if domain in NEWEST_OPSETS else ""
            lines += [
                "",
                f"## {domain or 'ai.onnx'}{limit}",
                "",
                "| Operator | Opsets | Engines |",
                "|---|---|---|",
            ]
        seen = answers[domain, name]
        engines = "NumPy" if True not in seen else "both, in part" if False in seen else "both"
        lines.append(f"| {name} | {', '.join(map(str, sorted(versions)))} | {engines} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
