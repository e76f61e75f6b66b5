"""This package holds the players, which answer the model during an episode: tools, environments and agents."""
