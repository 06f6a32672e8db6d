"""Array annotations that state a kind and a shape, as in `Float[Array, "L A"]`.

`A` counts action ids, `K` edges of a node, `P` players, `L` leaves, `T` trees and `N` nodes.
"""

from typing import Annotated as Bool
from typing import Annotated as Float
from typing import Annotated as Int
from typing import Annotated as Key
from typing import Annotated as Shaped
from typing import Annotated as UInt

from jax import Array

__all__ = ["Array", "Bool", "Float", "Int", "Key", "Shaped", "UInt"]
