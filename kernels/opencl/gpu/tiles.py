"""A product's shape, and the ways in which each template can cut it into tiles."""

from dataclasses import dataclass

from onnx_exec.ir.indexing import count, estimate
from onnx_exec.ir.sizes import ceil_div
from onnx_exec.kernels.opencl.gpu.fragments import Warps
from onnx_exec.kernels.opencl.gpu.matrices import Matrices
from onnx_exec.kernels.opencl.gpu.shifted import Grid, grid_of
from onnx_exec.kernels.opencl.gpu.stages import ROW_BYTES, STAGE
from onnx_exec.kernels.opencl.target import Target

# The depths that the direct template reads at once.
CHUNK = 32


@dataclass(frozen=True)
class Shape:
    matrices: int
    rows: int
    columns: int
    depth: int
    # How many rows read each element of `a`.
    overlap: int
    # Whether `a` can be read in vectors, and whether they can be copied as they are.
    vectors: bool
    copies: bool
    light: bool
    # Whether the number of rows is the only size that may change from call to call.
    fixed: bool
    # The halves that the epilogue reads for each result, and the functions that it applies.
    reads: int
    calls: int
    # Whether rows overlap in runs that do not fill a stage, which are slow to copy.
    scattered: bool
    grid: Grid | None

    @staticmethod
    def of(matrices: Matrices, width: int, copies: bool, target: Target) -> "Shape":
        step = matrices.step
        return Shape(
            *matrices.dimensions,
            overlap=matrices.overlap,
            vectors=matrices.has_vectors(width),
            copies=copies,
            light=matrices.is_light(target),
            fixed=all(isinstance(n, int) for n in (count(step.batch), matrices.columns, matrices.depth)),
            reads=matrices.epilogue_reads,
            calls=matrices.epilogue_calls,
            scattered=matrices.overlap > 1 and estimate(step.depth[-1].extent) < STAGE,
            grid=grid_of(matrices) if copies else None,
        )

    def tiles(self, height: int, width: int, parts: int) -> int:
        return self.matrices * ceil_div(self.rows, height) * ceil_div(self.columns, width) * parts


@dataclass(frozen=True)
class Direct:
    warps: Warps
    # The chunks of the depth that a warp has in flight.
    chunks: int
    parts: int
    # The groups that are to share a compute unit.
    resident: int
    small: bool


@dataclass(frozen=True)
class Staged:
    warps: Warps
    stages: int
    # Whether a stage's products still run while the next stage is awaited.
    overlapped: bool
    parts: int
    resident: int
    small: bool

    @property
    def local_bytes(self) -> int:
        return self.stages * (self.warps.height + self.warps.width) * ROW_BYTES


@dataclass(frozen=True)
class Piped:
    # One team's.
    warps: Warps
    teams: int
    stages: int
    # The blocks of 64 depths in a panel of weights that stays in local memory, if one does.
    kept: int
    groups: int
    # With one, stages are shifted.
    grid: Grid | None = None
    parts = resident = 1
    small = False

    @property
    def members(self) -> int:
        """A team's warpgroups."""
        return self.warps.rows // 4

    @property
    def rows_bytes(self) -> int:
        """Those of `a` in one stage."""
        return self.grid.stage_bytes(self.warps.height) if self.grid else self.warps.height * ROW_BYTES

    @property
    def operand_bytes(self) -> int:
        return self.stages * self.rows_bytes + (self.kept or self.stages) * self.warps.width * ROW_BYTES

    @property
    def local_bytes(self) -> int:
        return self.operand_bytes + 8 * (2 * self.stages + self.teams)

    @property
    def early_vectors(self) -> int:
        """The epilogue's inputs that there are registers for while the products run."""
        return max(self.registers[1] - 4 * self.warps.m * self.warps.n - 40, 0) // 4

    @property
    def registers(self) -> tuple[int, int]:
        """Those of a work-item that copies, and of one that multiplies. Together they have all."""
        workers, fragments = self.teams * self.members, self.warps.m * self.warps.n
        if workers == 2:
            return (88, 208) if fragments <= 32 else (56, 224)
        if workers == 3:
            return (104, 136) if fragments <= 16 and self.warps.height > 128 else (56, 152)
        return 64, 104


@dataclass(frozen=True)
class Portable:
    """`rows` by `columns` work-items, each with `m` by `n` sums."""

    rows: int
    columns: int
    m: int
    n: int
    depth: int
    parts: int

    @property
    def height(self) -> int:
        return self.rows * self.m

    @property
    def width(self) -> int:
        return self.columns * self.n

    @property
    def pitch(self) -> int:
        return self.height + 4

    @property
    def floats(self) -> int:
        return self.depth * (self.pitch + self.width)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.floats
