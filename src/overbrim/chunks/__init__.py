"""Parameters packed into chunks: their stored state, their whole copies, their moves."""
