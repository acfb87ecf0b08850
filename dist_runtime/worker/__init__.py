"""From the fork server to the user's function: how a rank starts, runs its task and exits."""
