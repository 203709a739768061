"""Predictions, figures and contact sheets."""
