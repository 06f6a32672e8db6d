"""Agents, and matches between them."""

from jaxmcts.arena import Agent, MatchResult, elo, match, random_agent

__all__ = ["Agent", "MatchResult", "elo", "match", "random_agent"]
