"""The sources of a ``Profile``: shapes, a traced step and a meta run."""
