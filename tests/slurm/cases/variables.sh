### of a plain job
job -J plain -w n1 <<< 'show JOB_ID JOBID JOB_NAME JOB_USER JOB_UID JOB_GID CLUSTER_NAME SUBMIT_DIR JOB_PARTITION JOB_NODELIST NODELIST JOB_NUM_NODES NNODES NODEID PROCID LOCALID GTIDS NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE CPUS_PER_TASK CPUS_ON_NODE JOB_CPUS_PER_NODE MEM_PER_NODE RESTART_COUNT ARRAY_JOB_ID STEP_ID GPUS GPUS_ON_NODE JOB_GPUS; echo $SLURMD_NODENAME $ENVIRONMENT $((SLURM_TASK_PID == $$)); [ $SLURM_SUBMIT_HOST = $(hostname) ] && echo host'
### of tasks
job -N1 -n 3 -c 2 <<< 'show NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE CPUS_PER_TASK CPUS_ON_NODE JOB_CPUS_PER_NODE'
### of tasks on each node
job -N 2 --ntasks-per-node=3 <<< 'show NTASKS NTASKS_PER_NODE TASKS_PER_NODE JOB_NODELIST JOB_NUM_NODES JOB_CPUS_PER_NODE'
### of nodes alone
job -N 2 <<< 'show NTASKS NTASKS_PER_NODE TASKS_PER_NODE CPUS_ON_NODE JOB_CPUS_PER_NODE'
### of nodes that follow from tasks
job -n 4 --ntasks-per-node=2 <<< 'show JOB_NUM_NODES TASKS_PER_NODE'
### of more nodes than tasks
job -N 2 -n 1 <<< 'show JOB_NUM_NODES NTASKS'
### of memory
job --mem=300M <<< 'show MEM_PER_NODE MEM_PER_CPU'; job --mem-per-cpu=200 -c 2 <<< 'show MEM_PER_NODE MEM_PER_CPU'
### of gres
job --gres=gpu:4 -c 1 <<< 'show GPUS GPUS_ON_NODE GPUS_PER_NODE JOB_GPUS NTASKS; echo $CUDA_VISIBLE_DEVICES'
### of gpus
job -N1 --gpus=2 --cpus-per-gpu=2 --mem-per-gpu=200 <<< 'show GPUS GPUS_ON_NODE GPUS_PER_NODE CPUS_PER_GPU MEM_PER_GPU CPUS_ON_NODE NTASKS'
### of gpus on each node
job -N 2 --gpus-per-node=3 -c 1 <<< 'show GPUS GPUS_ON_NODE GPUS_PER_NODE'
### of gpus for each task
job -N1 -n 2 --gpus-per-task=2 <<< 'show GPUS GPUS_ON_NODE GPUS_PER_TASK'
### of a step
job -w n1 -n 2 <<< 'srun bash -c "show PROCID LOCALID NODEID NTASKS NPROCS NNODES JOB_NUM_NODES STEP_ID STEPID STEP_NUM_TASKS STEP_NUM_NODES STEP_NODELIST STEP_TASKS_PER_NODE TASKS_PER_NODE GTIDS CPUS_ON_NODE | xargs" | sort'
### of a step on two nodes
job -N 2 --ntasks-per-node=2 <<< 'srun bash -c "echo \$(show PROCID LOCALID NODEID NTASKS NTASKS_PER_NODE STEP_NODELIST STEP_TASKS_PER_NODE GTIDS) \$SLURMD_NODENAME \$((SLURM_TASK_PID == \$\$))" | sort'
### of a smaller step
job -N 2 --ntasks-per-node=2 <<< 'srun -N1 -n1 -w n2 bash -c "show NODEID NTASKS NNODES JOB_NUM_NODES NODELIST JOB_NODELIST STEP_NODELIST STEP_NUM_NODES TASKS_PER_NODE"'
### steps are numbered
job <<< 'for i in a b c; do srun printenv SLURM_STEP_ID; done'
### no ranks of torch
job -N 2 <<< 'srun sh -c "echo \${RANK-no} \${LOCAL_RANK-no} \${WORLD_SIZE-no}"'
