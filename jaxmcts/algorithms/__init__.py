"""The searches, each written for one node, as in its paper."""
