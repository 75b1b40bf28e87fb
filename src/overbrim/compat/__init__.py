"""ColossalAI's names, translated to Overbrim's parts. ``names`` lists them all."""
