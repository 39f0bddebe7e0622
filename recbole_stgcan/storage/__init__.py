"""Persistent state: run directories, the journal, format migrations and user deletion."""
