"""What the compiler asks the templates to compute, and what it gets back."""

from dataclasses import dataclass, field, replace

import numpy as np

from onnx_exec.ir import sizes
from onnx_exec.ir.indexing import Axis, count, estimate
from onnx_exec.ir.shapes import Window
from onnx_exec.ir.sizes import Size, Symbol
from onnx_exec.kernels.opencl.buffers import Buffer
from onnx_exec.kernels.opencl.expr import (
    Call,
    Expr,
    Guarded,
    Load,
    Reduce,
    Slot,
    Store,
    cast,
    constant_view,
    merge_axes,
    rewriter,
)


@dataclass
class Loop:
    """One store per index of `axes`, which are listed slowest first. The value may hold reductions.

    A single work-item runs through the `serial` axes in order, as a scan or a scatter needs.
    """

    axes: list[Axis]
    store: Store
    serial: list[Axis] = field(default_factory=list)
    flops = 0

    @property
    def outer_axes(self) -> list[Axis]:
        return self.axes + self.serial


@dataclass
class Stencil:
    """A depthwise convolution or a pool: `total` combines `term` over the `taps` of `window`.

    `axes` are the batch, the channel and the spatial axes, slowest first. `term` is guarded by every spatial
    condition, even one that always holds, so that a template may run past the output's edge.
    """

    axes: list[Axis]
    channel: Axis
    spatial: list[Axis]
    taps: list[Axis]
    window: Window
    function: str
    term: Guarded
    total: Slot
    store: Store
    # The input as `term` reads it, and as a function of its own spatial axes.
    element: Expr
    source: Expr
    source_axes: list[Axis]
    # The product that computes the input, if that is not stored.
    producer: "Product | None" = None
    # Likewise, the vertical pass of a separable filter.
    first_pass: "Stencil | None" = None

    @property
    def label(self) -> str:
        extents = "x".join(str(estimate(axis.extent)) for axis in self.axes)
        return f"{extents} by {'x'.join(map(str, self.window.kernel))}"

    @property
    def outer_axes(self) -> list[Axis]:
        return self.axes

    @property
    def flops(self) -> Size:
        before = self.producer or self.first_pass
        return 2 * count(self.axes + self.taps) + (before.flops if before else 0)

    def reads_just(self, product: "Product") -> bool:
        """Whether the input is the 2-D convolution `product`, of constant weights, element by element."""
        load, axes = self.element, [*product.rows, product.column]
        if len(self.spatial) != 2 or not isinstance(load, Load) or load.buffer is not product.store.buffer:
            return False
        extents = (self.axes[0].extent, *self.term.extents, self.channel.extent)
        if not sizes.same(count(product.batch), 1) or not sizes.same_shape(
            tuple(axis.extent for axis in axes), extents
        ):
            return False
        index = (self.axes[0].index, *self.term.indices, self.channel.index)
        written = sizes.substitute(product.store.address, dict(zip(axes, index, strict=True)))
        constant = constant_view(product.b, [*product.depth, product.column]) is not None
        return constant and sizes.same(written, load.address)

    def as_loop(self) -> Loop:
        term = self.term.remade(self.term.args, self.term.indices)
        return Loop(self.axes, rewriter({}, {self.total: Reduce(self.function, term, self.taps)})(self.store))


@dataclass
class Image:
    """The input [N, C, ...] of a convolution, for templates that need more than its unrolled windows."""

    axes: list[Axis]
    element: Expr
    window: Window
    # The kernel's axes, then the input channel, as `Product.b` uses them.
    taps: list[Axis]


@dataclass
class Product:
    """A matrix product, or a convolution as one: `total` is the sum of `a * b` over `depth`.

    `a` varies with batch, rows and depth, and `b` with batch, depth and column. A convolution's
    padding is a `Guarded` round `a`. With `narrow`, both may be rounded to that type.
    """

    batch: list[Axis]
    rows: list[Axis]
    column: Axis
    depth: list[Axis]
    a: Expr
    b: Expr
    total: Slot
    store: Store
    narrow: np.dtype | None = None
    image: Image | None = None
    # The norm that computes `a`, if that has no step of its own.
    producer: Loop | None = None

    @property
    def label(self) -> str:
        batch, *extents = (
            estimate(count(axes)) for axes in (self.batch, self.rows, [self.column], self.depth)
        )
        return f"{batch} of " * (batch > 1) + " x ".join(map(str, extents))

    @property
    def outer_axes(self) -> list[Axis]:
        return [*self.batch, *self.rows, self.column]

    @property
    def flops(self) -> Size:
        return 2 * count(self.outer_axes + self.depth)

    def merged(self) -> "Product":
        """The same product over as few axes as possible, for a template that packs `b` beforehand.

        `b` and `image` keep the old axes. Positions in the flattened batch and depth do not change.
        """
        groups, values = [], dict[Symbol, Size]()
        for axes in (self.batch, self.rows, self.depth):
            merged, renamed = merge_axes(axes, self.a, self.store)
            groups.append(merged)
            values.update(renamed)
        batch, rows, depth = groups
        total = Slot(self.total.dtype, [*batch, *rows, self.column])
        a, store = map(rewriter(values, {self.total: total}), (self.a, self.store))
        return replace(
            self, batch=batch, rows=rows, depth=depth or [Axis("k", 1)], a=a, total=total, store=store
        )

    def as_loop(self) -> Loop:
        term = Call("multiply", [cast(self.a, self.total.dtype), cast(self.b, self.total.dtype)])
        store = rewriter({}, {self.total: Reduce("add", term, self.depth)})(self.store)
        return Loop(self.outer_axes, store)


@dataclass
class Attention:
    """`total` = softmax(`score`) @ v, where `score` is a function of `product` = q @ k.

    q varies with (query, depth), k with (key, depth), v with (key, column), and all with `batch`.
    With `zero_masked`, a row whose softmax is NaN gives zeros.
    """

    batch: list[Axis]
    query: Axis
    key: Axis
    depth: Axis
    column: Axis
    q: Expr
    k: Expr
    v: Expr
    product: Slot
    score: Expr
    zero_masked: bool
    total: Slot
    store: Store
    narrow: np.dtype | None = None

    @property
    def label(self) -> str:
        sides = (count(self.batch), self.query.extent, self.key.extent, self.depth.extent)
        return "{} of {} x {} x {}".format(*map(estimate, sides))

    @property
    def outer_axes(self) -> list[Axis]:
        return [*self.batch, self.query, self.column]

    @property
    def flops(self) -> Size:
        return 2 * count([*self.batch, self.query, self.key]) * (self.depth.extent + self.column.extent)


Step = Loop | Stencil | Product | Attention


@dataclass(frozen=True)
class Operand:
    """A pointer that a kernel takes: `offset` elements into a buffer."""

    buffer: Buffer
    offset: int
    written: bool


@dataclass
class Kernel:
    """The body of a device function that computes one of `tiles` independent tiles.

    Its parameters are in `program.signature`. The text names no buffer and no offset, so layers of
    the same shape share one function.
    """

    label: str
    body: str
    operands: list[Operand]
    tiles: Size
    # Definitions that the body calls, by name.
    helpers: dict[str, str]
    # The symbolic sizes that the body reads.
    symbols: frozenset[sizes.Symbol]
    # Global memory that each work-group has to itself.
    scratch_bytes: Size = 0
    local_bytes: int = 0
    # On a GPU: whether it may share a launch with others, and else the groups that are to share a unit.
    chained: bool = False
    resident: int = 0
    # The work-items in a group, if the template settles that.
    threads: int = 0

    @property
    def serial(self) -> bool:
        return self.label.startswith("serial")
