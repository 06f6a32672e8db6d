"""Selection, expansion and backup; the breadth-first passes of RMCTS; subtree reuse."""
