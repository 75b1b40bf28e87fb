from overbrim.platform.run_flags import FLAGS, flags, say, with_flags  # noqa: F401
