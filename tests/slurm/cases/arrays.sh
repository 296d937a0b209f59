### variables
await $(submit -a 1-10:3 -o '%a.out' --wrap 'echo $SLURM_ARRAY_TASK_ID $SLURM_ARRAY_TASK_MIN $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_STEP $SLURM_ARRAY_JOB_ID'); tail *.out
### list of indices
await $(submit -a 0,5-6,9 --wrap 'echo $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_STEP'); tail slurm-*
### each job has its own id
await $(submit -a 0-2 -o '%A_%3a' --wrap 'echo $SLURM_JOB_ID'); ls; cat * | sort -u | wc -l
### limit
await $(submit -a 0-3%1 --wrap 'mkdir lock && sleep 0.3 && rmdir lock && echo alone >> log'); cat log
### pending in squeue
id=$(held -a 0-5,7%2); squeue -h -j $id -o '%i %F %K %t'; squeue -h -r -j $id -o '%i %K'; scancel $id
### steps in squeue
id=$(held -a 1-9:2); squeue -h -j $id -o '%i'; scancel $id
### one job in squeue
id=$(held -a 1-4); squeue -h -j ${id}_2 -o '%i %t'; scancel $id
### pending in sacct
id=$(held -a 0-5,7%2); eventually is_accounted $id; sacct -P -o JobID,State,NodeList -j $id; scancel $id
### finished in sacct
id=$(submit -a 0-2%1 --wrap 'exit $SLURM_ARRAY_TASK_ID'); await $id; sacct -nXP -o JobID,State,ExitCode -j $id; sacct -nXP -o JobID,State -j ${id}_1
### cancel some
id=$(held -a 1-6 -o %a.out); scancel ${id}_2 "${id}_[4-5]"; squeue -h -r -j $id -o %K; scontrol release $id; await $id; ls
### dependency on one job
a=$(submit -a 0-1 --wrap 'sleep 1; exit $SLURM_ARRAY_TASK_ID'); verdict $(submit -d afterok:${a}_0 --wrap true)
### corresponding jobs
a=$(submit -H -a 0-2 --wrap 'test $SLURM_ARRAY_TASK_ID != 1'); b=$(submit -a 0-2 -d aftercorr:$a --wrap 'touch ran$SLURM_ARRAY_TASK_ID')
scontrol release $a; await $a; eventually test -e ran0 -a -e ran2; ls ran*; scancel $b
