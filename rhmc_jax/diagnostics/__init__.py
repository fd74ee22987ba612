"""Pure functions of the draws: estimates, and the convergence check."""
