"""One transition, and the two drivers that repeat it."""
