### cancel of a pending job
id=$(held); scancel $id; echo $?; verdict $id; squeue -h -t all -j $id -o '%t %T'
### cancel of a running job
id=$(submit -w n1 -o out --wrap 'echo > began; exec sleep 100'); appears began; scancel $id; await $id; sacct -nP -o JobID,State,ExitCode -j $id; grep -o 'JOB.*' out
### cancel lets a trap run
printf '#!/bin/bash\ntrap "echo trapped; exit 1" TERM\necho > began\nsleep 100 & wait\n' > a.sh
id=$(submit -o out a.sh); appears began; scancel $id; await $id; grep trapped out
### cancel by name and state
a=$(held -J doomed); b=$(held -J doomed); c=$(held -J spared); scancel -n doomed -t PENDING -u root; squeue -h -j $a,$b,$c -o %j; scancel -t RUNNING $c; squeue -h -j $c -o %j; scancel $c
### cancel of an unknown or finished job
id=$(submit --wrap true); await $id; scancel $id; echo $?; scancel 999999; echo $?; sacct -nXP -o State -j $id
### cancel needs a job
refused 'No job identification provided' scancel; refused 'Invalid job id' scancel abc
### a signal goes to the steps
printf '#!/bin/bash\ntrap "echo script" USR1\nsrun bash -c '\''trap "echo task; exit" USR1; echo > began; sleep 100 & wait'\''\n' > a.sh
id=$(submit -o out a.sh); appears began; scancel -s USR1 $id; await $id; cat out
### a signal goes to the script
printf '#!/bin/bash\ntrap "echo script; exit" USR2\necho > began\nsleep 100 & wait\n' > a.sh
id=$(submit -o out a.sh); appears began; scancel $id --batch --signal=SIGUSR2; verdict $id; cat out
### a signal goes to all
printf '#!/bin/bash\ntrap "echo script" USR1\nbash -c '\''trap "echo child; exit" USR1; echo > began; sleep 100 & wait'\''\n' > a.sh
id=$(submit -o out a.sh); appears began; scancel -f -s 10 $id; await $id; sort out
### warning before the limit to the script
job -t 1 --signal=B:USR1@56 <<< 'trap "echo warned; exit" USR1; sleep 100 & wait' | head -n 1
### warning before the limit to the steps
job -N 2 -t 1 --signal=USR2@54 <<< 'srun bash -c "trap \"echo warned; exit\" USR2; sleep 100 & wait"; echo after'
### requeue from inside
job --open-mode=append <<< 'echo leg ${SLURM_RESTART_COUNT:-0}; [ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 100; }' | grep -o 'leg.*\|DUE TO JOB REQUEUE'
### requeue and hold
id=$(submit --wrap 'echo > began; sleep 100'); appears began; scontrol requeuehold $id; eventually is_in PENDING $id; scontrol show job $id | grep -o 'Restarts=[0-9]*'; scancel $id
### requeue that the job forbids
id=$(submit --no-requeue --wrap 'echo > began; sleep 100'); appears began; refused 'presently disabled' scontrol requeue $id; scancel $id
### suspend and resume
id=$(submit --wrap 'echo > began; until [ -e gate ]; do sleep 0.2; done'); appears began; scontrol suspend $id; squeue -h -j $id -o '%t %T'; scontrol resume $id; touch gate; verdict $id
### a job submits the next
printf '#!/bin/sh\necho leg $1 $SLURM_JOB_NAME $A >> log\n[ $1 = 2 ] || A=kept sbatch -J next a.sh 2\n' > a.sh
await $(submit -o out -J first a.sh 1); cat out; await $(grep -o '[0-9]*$' out); cat log
### a job sees and cancels jobs
other=$(held -J other); job -J self <<< "squeue -h -j \$SLURM_JOB_ID,$other -S j -o '%j %T %u'; scancel $other; scontrol show job \$SLURM_JOB_ID | grep -o 'JobState=[A-Z]*'"; verdict $other
### time limit
id=$(submit -t 0:02 -w n1 -o out --wrap 'exec sleep 200'); await $id; sacct -nXP -o State -j $id; squeue -h -t all -j $id -o '%t %r'; grep -o 'JOB.*' out
### requeue of a finished job
id=$(submit --wrap 'echo leg ${SLURM_RESTART_COUNT:-0} >> log'); await $id; scontrol requeue $id; eventually grep -q 'leg 1' log; cat log
