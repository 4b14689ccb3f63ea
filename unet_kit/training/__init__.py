"""Recipes, augmentation, run planning, run state and monitoring."""
