"""Deal with the process, the file system and the user's own code."""
