"""What a model file may ask of an importer. Real models stay far below these."""

# Subgraphs within subgraphs and functions calling functions, counted together.
MAX_NESTING = 30
# Nodes that inlining a model's functions may create.
MAX_INLINED_NODES = 1_000_000
# The dense size of all of a model's sparse tensors.
MAX_DENSIFIED_BYTES = 4 << 30
