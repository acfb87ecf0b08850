"""SLURM and this machine behind two small interfaces; the only code that runs sbatch, squeue or scontrol."""
