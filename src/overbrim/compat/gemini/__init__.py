"""``ColoDDP``, and Gemini on the engine."""
