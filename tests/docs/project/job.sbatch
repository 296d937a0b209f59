#!/bin/sh
#SBATCH --job-name=train
#SBATCH --time=10
srun python train.py
