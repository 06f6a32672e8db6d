"""Agents, and matches between them. This needs no extra."""

from jaxmcts.arena.agent import Agent, random_agent
from jaxmcts.arena.matches import match
from jaxmcts.arena.scoring import MatchResult, elo
from jaxmcts.arena.tournaments import Standings, tournament

__all__ = ["Agent", "MatchResult", "Standings", "elo", "match", "random_agent", "tournament"]
