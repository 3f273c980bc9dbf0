"""The frozen model that rewards are measured against, and its remembered scores."""
