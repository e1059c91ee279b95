"""A conversion, step by step."""

import numpy as np

from onnx_exec.conversion import signature
from onnx_exec.conversion.check import Check, Samples
from onnx_exec.conversion.image_layout import set_layout
from onnx_exec.conversion.opsets import at_opset
from onnx_exec.conversion.report import Census, Report
from onnx_exec.conversion.settings import BFLOAT16_OPSET, Settings
from onnx_exec.conversion.skeleton import Skeleton
from onnx_exec.conversion.trial import name_random_nodes
from onnx_exec.converters.load import ModelSource, load_model
from onnx_exec.feeds import shape_fits
from onnx_exec.ir.dtypes import PRECISIONS
from onnx_exec.passes.narrowing import narrow
from onnx_exec.passes.simplify import simplify


class Conversion:
    """Once made, `model` takes and returns what the converted model will. `finish` then rewrites it."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self.model = load_model(source)
        census = Census.of(self.model.graph)
        self.report = Report(census, census)
        self._change_signature()

    def finish(self, samples: Samples = ()) -> None:
        """Failures of the check are left in the report, for the caller to raise or to override."""
        settings = self._settings
        name_random_nodes(self.model.graph)
        check = Check(self.model, samples, self.report) if settings.check else None
        self._change_opset()
        simplify(self.model.graph)
        signature.complete_outputs(self.model, settle_sizes=bool(settings.shapes))
        if settings.precision:
            is_half = settings.precision == "fp16"
            overflowing = check.before_narrowing(self.model.graph, watch=is_half) if check else set()
            narrow(self.model, PRECISIONS[settings.precision], overflowing, settings.narrow_io)
            if overflowing:
                self.report.notes.append(
                    f"{len(overflowing)} values are too large for float16, and stay float32."
                )
        self._read_back()
        if check:
            check.final(self.model.graph, settings.precision, settings.tolerance)

    def _change_signature(self) -> None:
        model, settings = self.model, self._settings
        if settings.inputs or settings.outputs:
            signature.cut(model, settings.inputs, settings.outputs)
        # A shape may be given in the old layout or in the new one.
        inputs = {value.name: value for value in model.graph.inputs}
        later = {
            name: shape
            for name, shape in settings.shapes.items()
            if settings.layout and name in inputs and not shape_fits(np.ravel(shape).tolist(), inputs[name])
        }
        sooner = {name: shape for name, shape in settings.shapes.items() if name not in later}
        signature.fix_shapes(model, sooner)
        if settings.layout:
            changed = ", ".join(map(repr, set_layout(model, settings.layout)))
            self.report.notes.append(
                f"Turned to {settings.layout.upper()}: {changed or 'nothing needed to be'}."
            )
        signature.fix_shapes(model, later)
        for edit in settings.edits:
            edit(model)

    def _change_opset(self) -> None:
        present = self.model.opsets.get("")
        wanted = self._settings.opset
        if wanted is None and self._settings.precision == "bf16" and present and present < BFLOAT16_OPSET:
            wanted = BFLOAT16_OPSET
            self.report.notes.append(f"The opset is now {wanted}, the first that has bfloat16.")
        if wanted and present and wanted != present:
            self.model = at_opset(self.model, wanted)
        elif wanted:
            self.model.opsets[""] = wanted

    def _read_back(self) -> None:
        """Export the model, show it to ONNX's checker, and import it, so that the file is what is checked."""
        skeleton = Skeleton(self.model)
        if complaint := skeleton.complaint():
            if Skeleton(load_model(self._source)).complaint():
                self.report.warnings.append(
                    f"ONNX's checker refuses the result, as it does the original: {complaint}"
                )
            else:
                self.report.failures.append(f"ONNX's checker refuses it: {complaint}")
        self.model = skeleton.model()
        self.report.after = Census.of(self.model.graph)
