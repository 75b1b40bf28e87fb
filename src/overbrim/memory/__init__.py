"""Memory tiers and their ledgers."""
