"""Running `fit` for each point of a grid, and ranking the runs."""
