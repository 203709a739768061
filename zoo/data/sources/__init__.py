"""Reads the containers that users hold: folders, archives, tables and shards."""
