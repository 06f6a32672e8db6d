"""What the searches share: the tree, the two engines, and how a position is evaluated."""
