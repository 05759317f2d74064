"""The control socket: answers clients' requests, and carries out their commands."""
