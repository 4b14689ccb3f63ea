"""NIfTI scans: discovery, label maps, loading, validation and conversion."""
