"""Launch, process groups, device meshes and seed modes."""
