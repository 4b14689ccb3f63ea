"""Overlays, contours and plots."""
