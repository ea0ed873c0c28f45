"""Image towers, the connectors that lead from them to a decoder, and the families that have them."""
