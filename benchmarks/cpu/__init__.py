"""The CPU benchmark, which docs/performance.md describes. It needs Linux."""
