"""Hold the two files that run in the processes of --start-vllm. They import nothing from isograd."""
