"""From a recipe and the tensors of a call to attention launches."""
