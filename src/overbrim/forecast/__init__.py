"""Predict a run from shapes alone: its plan, its memory and its speed."""

from overbrim.forecast.predict import plan
from overbrim.forecast.result import Forecast

__all__ = ["Forecast", "plan"]
