"""`flashpos extrapolate`: trains small models at one sequence length, and evaluates them at longer ones."""
