"""This package supplies a run's batches: from a data set, or from episodes that the policy plays for rewards.

source.py defines what the training loop sees. For RL, rollouts.py asks a sampler (samplers.py) for episodes, which the
runner (runner.py) plays with the help of a player (players/), and then has them scored (rewards/).
"""
