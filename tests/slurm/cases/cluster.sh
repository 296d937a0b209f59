### sinfo's default columns
sinfo; sinfo -s
### sinfo by node
sinfo -N; sinfo -N -h -p main -o '%N %c %G %f %T %C'
### sinfo's partitions
sinfo -o %P; sinfo -h -o '%R|%a|%l|%D|%F|%N'; sinfo -h -p small -O Partition:8,NodeList:6,CPUs:3,Gres
### sinfo with jobs
a=$(submit -w n1 --exclusive --wrap 'echo > a; sleep 100'); b=$(submit -w n2 -c 3 --wrap 'echo > b; sleep 100'); appears a; appears b
sinfo -p main; sinfo -h -N -p main -o '%n %T %C' | cut -d ' ' -f 2-; sinfo -h -t alloc -o %N; scancel $a $b; await $a $b
### a drained node
scontrol update NodeName=n2 State=DRAIN Reason=fan; sinfo -h -n n2 -p main -o '%t %T %E'; scontrol update nodename=n2 state=resume; job -w n2 <<< 'echo $SLURMD_NODENAME'
### exclusive
job --exclusive <<< 'show CPUS_ON_NODE JOB_CPUS_PER_NODE GPUS_ON_NODE NTASKS; echo $CUDA_VISIBLE_DEVICES; srun echo task'
### a full cluster
a=$(submit -N 2 --exclusive --wrap 'echo > a; sleep 100'); appears a; b=$(submit --wrap true); eventually sh -c "squeue -h -j $b -o %R | grep Resources"
squeue -o '%t %D %C %R'; srun -I true; echo $?; salloc --immediate=1 true; echo $?; scancel $a; verdict $b
### more tasks than a node holds
job -n 16 <<< 'show JOB_NUM_NODES TASKS_PER_NODE JOB_CPUS_PER_NODE'
