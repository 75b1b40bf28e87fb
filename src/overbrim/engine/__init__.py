"""``prepare``, and the decisions of when to fetch, release and reduce."""
