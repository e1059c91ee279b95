"""Generates OpenCL C. `steps` says what to compute, and a template per step and target says how."""
