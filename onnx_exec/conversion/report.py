"""What a conversion did, and what its check found."""

from collections import Counter
from dataclasses import dataclass, field

from onnx_exec.errors import ConversionError
from onnx_exec.ir.graph import Graph


@dataclass(frozen=True)
class Census:
    """The nodes of each operator, those in subgraphs included, and the size of the weights."""

    operators: dict[str, int]
    weight_bytes: int

    @staticmethod
    def of(graph: Graph) -> "Census":
        operators = Counter(node.op for node in graph.all_nodes())
        return Census(dict(operators.most_common()), sum(array.nbytes for array in graph.weights()))

    @property
    def nodes(self) -> int:
        return sum(self.operators.values())


@dataclass
class Report:
    before: Census
    after: Census
    # "samples", "generated inputs", or None where the models were not run.
    checked_on: str | None = None
    # The relative L2 error of each output.
    errors: dict[str, float] = field(default_factory=dict)
    # None where the errors are only reported.
    tolerance: float | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def raise_failures(self) -> None:
        if self.failures:
            raise ConversionError(
                f"The converted model failed its check. {' '.join(self.failures)} To have it all the same, "
                "use --force, or force=True in Python."
            )
