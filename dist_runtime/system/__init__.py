"""Files, addresses, ports, processes, memory and common phrases. It knows nothing of sweeps."""
