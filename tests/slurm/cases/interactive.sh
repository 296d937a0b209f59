### srun prints and exits as its command does
srun sh -c 'echo out; echo err >&2; exit 7' 2> err; echo $?; grep -x err err
### srun takes input
printf 'a\nb\n' | srun wc -l; seq 300000 > big; srun cat < big | cmp - big && echo same
### srun with tasks on two nodes
srun -N 2 -n 4 --ntasks-per-node=2 -l printenv SLURMD_NODENAME | sort
### srun's variables
A=1 srun -w n2 -c 2 --gres=gpu:4 bash -c 'show JOB_NAME NTASKS CPUS_PER_TASK JOB_NODELIST PROCID STEP_ID; echo $A $CUDA_VISIBLE_DEVICES; pwd'
### srun is accounted
srun -J accounted sh -c 'echo $SLURM_JOB_ID > id; exit 1'; verdict $(cat id); ls
### srun to files
srun -n 2 -o %t.txt printenv SLURM_PROCID; tail *.txt
### srun is cancelled
srun sh -c 'echo $SLURM_JOB_ID > id; exec sleep 100' & appears id; scancel $(cat id); wait $! || echo failed; await $(cat id); sacct -nXP -o State -j $(cat id)
### srun passes a signal on
srun bash -c 'trap "echo got; exit" USR1; echo > began; sleep 100 & wait' & appears began; kill -USR1 $!; wait $!
### srun with a terminal
script -qec "srun --pty sh -c 'test -t 0 && test -t 1 && echo terminal'" /dev/null | tr -d '\r' | grep -o terminal
### srun refuses what cannot run
srun -c 99 true; echo $?; srun -p nowhere true; echo $?; srun; echo $?
### srun into a running job
id=$(submit -N 2 --wrap 'echo > began; sleep 100'); appears began; echo in | srun --jobid=$id --overlap -N1 -n1 -w n2 sh -c 'echo $SLURMD_NODENAME $SLURM_JOB_ID $(cat); exit 3'; echo $?; squeue -h -j $id -o %T; scancel $id
### salloc runs a command here
salloc -N 2 --ntasks-per-node=2 -J here bash -c 'show JOB_NAME JOB_NODELIST JOB_NUM_NODES NTASKS TASKS_PER_NODE PROCID; squeue -h -j $SLURM_JOB_ID -o %T' 2> err; grep -E 'Granted|Relinq' err
### salloc and srun
salloc -N 2 bash -c 'export A=1; srun sh -c "echo \$SLURMD_NODENAME \$A" | sort; srun -N1 -n1 printenv SLURM_STEP_ID'
### salloc's status
salloc sh -c 'echo $SLURM_JOB_ID > id; exit 6'; echo $?; verdict $(cat id)
### salloc without a shell
salloc --no-shell -J shell-less; id=$(squeue -h -n shell-less -o %i); srun --jobid $id echo inside; scancel $id
