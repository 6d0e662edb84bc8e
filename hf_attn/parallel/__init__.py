"""What data-parallel ranks know of each other, and the collectives that this sizes."""
