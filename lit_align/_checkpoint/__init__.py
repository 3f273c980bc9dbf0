"""What a run stores: today's format, the upgrade of older ones, and reading without running code."""
