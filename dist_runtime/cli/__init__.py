"""`dist-sweep`. It imports neither torch nor the app, and Hydra only to submit."""
