"""Work on several ranks: join them, pass errors between them, and use FSDP and context parallelism."""
