"""Metrics, stored scores, and the Dice and t-test reports."""
