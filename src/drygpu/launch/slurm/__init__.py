"""A SLURM cluster of virtual nodes: `sbatch`, `srun` and the others, as a batch script sees them."""
