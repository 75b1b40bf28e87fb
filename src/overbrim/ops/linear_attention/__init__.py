"""Gated delta-net and Mamba 2 layers, as fused operators that restart at each packed sequence."""
