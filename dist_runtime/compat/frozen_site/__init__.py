"""What makes any Python read the app's modules from the frozen copy. It needs only the standard library.

A rank puts this folder on `PYTHONPATH`, so that each Python that it starts runs `sitecustomize`.
"""
