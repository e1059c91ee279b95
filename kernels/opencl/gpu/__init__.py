"""Templates for GPUs. docs/gpu.md says which steps get which."""
