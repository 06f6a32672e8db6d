"""Games as pure step functions."""
