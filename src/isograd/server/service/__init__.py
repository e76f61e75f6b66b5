"""This package decides who sent each request, whether it is a retry, and which job answers it. It is thread-safe."""
