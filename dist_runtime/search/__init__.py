"""A search as functions of the record: the next trial's point, whether a trial stops early, and the best."""
