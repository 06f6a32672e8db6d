"""AlphaZero training."""
