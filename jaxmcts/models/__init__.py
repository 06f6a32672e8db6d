"""A game or a learned model, as the steps and evaluations that a search needs."""
