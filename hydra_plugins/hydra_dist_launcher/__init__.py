"""Hydra imports every module here in every app, so they stay thin and import nothing heavy."""
