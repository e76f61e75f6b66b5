"""This package scores episodes with reward functions, reward models and the built-in graders."""
