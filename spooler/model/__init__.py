"""The words and formats that the daemon and its clients share. Imports nothing else of ours."""
