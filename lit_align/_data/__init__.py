"""The data side: from the user's sources to each rank's batches."""
