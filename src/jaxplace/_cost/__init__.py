"""Works out memory, time and cost from what a run recorded, and from a chip. It needs no JAX."""
