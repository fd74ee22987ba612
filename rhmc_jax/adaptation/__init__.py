"""The stages of warm-up and their estimators, as pure functions of arrays."""
