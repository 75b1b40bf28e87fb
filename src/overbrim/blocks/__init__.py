"""How a repeated block runs: kept, recomputed or offloaded; tiled; compiled; in fp8."""
