"""How good an encoder's features are."""
