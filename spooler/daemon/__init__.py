"""The daemon, which accepts drops, schedules jobs and answers clients.

It runs as the spool's owner, or as root on a shared spool. It never unpickles, imports or runs what users wrote.
"""
