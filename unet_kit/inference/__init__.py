"""Checkpoints, pre- and post-processing pipelines, and the predictor."""
