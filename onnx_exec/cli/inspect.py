"""`onnx-exec inspect`."""

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from onnx_exec import passes
from onnx_exec.cli import arguments
from onnx_exec.cli.display import print_json, print_table, say
from onnx_exec.converters.load import load_model
from onnx_exec.ir.printer import format_graph, format_type
from onnx_exec.session import NodeArg


def inspect(
    model: arguments.ModelArgument,
    listing: Annotated[bool, typer.Option("--graph", help="List every node too.")] = False,
    optimized: Annotated[
        bool, typer.Option("--optimized", help="Describe the graph after a session's passes.")
    ] = False,
    as_json: arguments.JsonOption = False,
) -> None:
    """Describe a model: its inputs, outputs, operators and weights. No device is needed."""
    loaded = load_model(model)
    graph = loaded.graph
    if optimized:
        passes.prepare(graph)
    nodes = list(graph.all_nodes())
    operators = Counter(
        f"{node.domain}.{node.op}" if node.domain else node.op for node in nodes
    ).most_common()
    arrays = graph.weights()
    parameters, size = sum(array.size for array in arrays), sum(array.nbytes for array in arrays)
    producer = f"{loaded.producer_name} {loaded.producer_version}".strip()
    opsets = {domain or "ai.onnx": version for domain, version in loaded.opsets.items()}
    ends = {
        "inputs": [value for value in graph.inputs if value not in graph.defaults],
        "overridable": list(graph.defaults),
        "outputs": loaded.outputs,
    }

    if as_json:
        print_json(
            {
                "producer": producer,
                "opsets": opsets,
                **{role: [asdict(NodeArg.of(value)) for value in values] for role, values in ends.items()},
                "nodes": len(nodes),
                "operators": dict(operators),
                "parameters": parameters,
                "weight_bytes": size,
                "metadata": loaded.metadata,
                **({"graph": format_graph(graph)} if listing else {}),
            }
        )
        return
    say(f"producer: {producer or 'unknown'}")
    say(f"opsets:   {', '.join(f'{domain} {version}' for domain, version in opsets.items())}")
    say(f"weights:  {parameters:,} values, {size / 1e6:.1f} MB")
    say(f"nodes:    {len(nodes):,}")
    if loaded.metadata:
        say(f"metadata: {', '.join(loaded.metadata)}")
    say()
    rows = ([role.removesuffix("s"), v.name, format_type(v)] for role, values in ends.items() for v in values)
    print_table(["role", "name", "type"], rows)
    say()
    print_table(["operator", "count"], operators, right=["count"])
    if listing:
        for line in ["", *format_graph(graph).split("\n")]:
            say(line)
