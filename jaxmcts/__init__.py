"""Functional tree search for JAX."""

from jaxmcts.game import Game

__all__ = ["Game"]
