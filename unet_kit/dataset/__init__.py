"""Converted patients: storage, loading and subject identity."""
