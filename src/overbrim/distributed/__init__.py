"""Ranks: their launch, their collectives, and their agreement on what runs next."""
