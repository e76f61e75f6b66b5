"""What answers the model during an episode: the user's tools, environments or agent."""
