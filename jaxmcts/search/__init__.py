"""The public searches."""
