"""Whole programs, written as ColossalAI's users write them. None names Overbrim."""
