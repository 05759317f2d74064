"""Other libraries on the spool. Each needs an extra of its own."""
