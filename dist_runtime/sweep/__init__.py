"""The launcher's side: plan every run, then commit and submit, then watch the record."""
