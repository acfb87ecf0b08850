"""Reads where each run of a sweep stands, and puts that into words. It writes nothing."""
