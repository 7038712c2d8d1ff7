"""Everything that touches Triton's private or changing names."""
