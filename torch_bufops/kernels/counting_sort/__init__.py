"""The sort of tokens by expert: a stable counting sort of small integers, which gives their counts too."""
