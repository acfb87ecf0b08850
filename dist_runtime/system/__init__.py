"""What the machine offers: files, addresses, ports, processes and memory. It knows nothing of sweeps."""
