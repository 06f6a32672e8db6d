"""Games as pure step functions."""

from jaxmcts.games.connect_four import ConnectFour
from jaxmcts.games.dots_and_boxes import DotsAndBoxes
from jaxmcts.games.frontier import Frontier
from jaxmcts.games.loading import load_game
from jaxmcts.games.othello import Othello
from jaxmcts.games.pgx_adapter import from_pgx
from jaxmcts.games.pig import Pig

__all__ = ["ConnectFour", "DotsAndBoxes", "Frontier", "Othello", "Pig", "from_pgx", "load_game"]
