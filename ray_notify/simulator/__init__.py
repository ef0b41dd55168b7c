"""Simulated providers that implement the real protocols."""

from ray_notify.simulator.control import Simulator
from ray_notify.simulator.results import FeedbackCounts, Received, Shown, Summary

__all__ = ["FeedbackCounts", "Received", "Shown", "Simulator", "Summary"]
