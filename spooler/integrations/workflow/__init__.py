"""What ``spoolctl workflow`` is made of. Only a WOW:-P workflow needs an extra."""
