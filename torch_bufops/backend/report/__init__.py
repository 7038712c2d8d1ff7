"""What the passes decided, and `explain`, which shows it."""
