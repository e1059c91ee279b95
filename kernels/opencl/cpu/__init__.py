"""Templates for CPU drivers: work-groups of one item, explicit vectors and register tiles."""
