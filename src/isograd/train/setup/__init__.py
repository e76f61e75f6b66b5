"""What a run works out and checks before its first step."""
