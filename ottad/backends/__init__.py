"""How a network runs: eagerly, with faster CPU layers, or as CUDA graphs."""
