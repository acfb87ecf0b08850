"""Turns planned runs into jobs, on SLURM or on this machine."""
