"""A user's code runs in processes that each serve one episode at a time.

So a hang or a crash has one suspect, the global `random` is the episode's own, and plain code may
block or use signals. They are forked from one process that has imported the code, and are reused.
This is not a sandbox.
"""
