"""Agents, and matches between them."""

from jaxmcts.arena import Agent, MatchResult, Standings, elo, match, random_agent, tournament

__all__ = ["Agent", "MatchResult", "Standings", "elo", "match", "random_agent", "tournament"]
