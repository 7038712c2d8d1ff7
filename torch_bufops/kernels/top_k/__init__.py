"""A router's top-k: the few largest of each short row, in one launch."""
