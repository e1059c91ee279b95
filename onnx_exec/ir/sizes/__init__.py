"""Symbolic integers: tensor sizes, and the index arithmetic of kernels.

A `Sym` is a polynomial over atoms: symbols, and floor-division, modulo, min and max terms.
Arithmetic keeps it in a normal form and never searches. A comparison is settled from bounds where
it can be; otherwise it is answered for the sizes of the present call, and recorded as a guard.
`int()` pins a size to its present value in the same way.
"""

# ruff: noqa: F401
from onnx_exec.ir.sizes.arithmetic import (
    Atom,
    Size,
    Sym,
    Symbol,
    Term,
    below,
    ceil_div,
    maximum,
    minimum,
    polynomial,
    product,
    sole_atom,
    upper,
    within,
)
from onnx_exec.ir.sizes.guards import RELATIONS, Guards, Untraceable
from onnx_exec.ir.sizes.polynomials import bounds, hint, render, same, same_shape, symbols, terms
from onnx_exec.ir.sizes.substitution import evaluator, substitute
