"""``prepare``: inspect a model, plan it, and move its parameters into chunks."""
