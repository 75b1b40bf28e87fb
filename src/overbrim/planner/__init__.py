"""Pure arithmetic: the cost model, the search for a plan, and the rule for when to replan."""
