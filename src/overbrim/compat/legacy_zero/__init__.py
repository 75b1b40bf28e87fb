"""ColossalAI's first ZeRO: op hooks and per-tensor sharding, which programs subclass.

In ``prepare``, the engine decides when a weight is gathered. Here the program does: its op hook
calls its strategy, which replaces one tensor's payload, and then assigns ``param.data``. A chunk
moves only as a whole and owns its parameters' memory, so these tensors cannot live in chunks.

This package therefore holds the state that programs read and write. It uses Overbrim's module
hooks, saved-tensor hooks, ``Group`` collectives and lazy construction for the rest.
"""
