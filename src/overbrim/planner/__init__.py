"""Pure arithmetic from sizes to a plan."""
