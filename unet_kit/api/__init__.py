"""The Python API, and the output directory of predict.py."""
