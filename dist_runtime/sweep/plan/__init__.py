"""Decides what a sweep's runs are, and checks them, before anything is submitted."""
