"""Run a call again in backward, with the state that its first run had."""
