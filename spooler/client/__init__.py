"""The user's side: making drops, and asking the daemon or, when it is down, the files."""
