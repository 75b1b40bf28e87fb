"""Data parallel, Gemini and Booster, on the engine."""
