"""This package works out and checks what a run needs before its first step."""
