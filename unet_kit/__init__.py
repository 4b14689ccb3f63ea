"""The infrastructure around the paper's scripts, and the Python API of docs/python.md."""

# Lazy, because the API imports the scripts, which import this package.
lazy from unet_kit.api.model import load, score
lazy from unet_kit.utils.errors import UserError

__all__ = ["UserError", "load", "score"]
