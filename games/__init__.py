"""Games as pure step functions."""

from jaxmcts.games.connect_four import ConnectFour
from jaxmcts.games.dots_and_boxes import DotsAndBoxes
from jaxmcts.games.othello import Othello

__all__ = ["ConnectFour", "DotsAndBoxes", "Othello"]
