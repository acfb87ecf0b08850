"""What the machine offers: addresses, ports, processes and SLURM's notation for host lists."""
