"""nnx modules, Equinox modules and plain pytrees as flat lists of arrays."""
