"""The launcher beside what a user would pick instead. docs/measurements.md has the method and the figures."""
