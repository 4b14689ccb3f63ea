"""Errors, the command line, logging, files, tables and devices."""

import logging

logger = logging.getLogger("unet_kit")
