### one task for each that the job has
job -n 3 <<< 'srun echo task; srun -n 2 echo fewer'
### one task on each node by default
job -N 2 <<< 'srun printenv SLURMD_NODENAME | sort'
### label
job -n 2 <<< 'srun -l sh -c "echo a; echo b >&2; printf c" 2> err | sort; sort err'
### label of many tasks
job -n 11 <<< 'srun --label true; srun --label echo x | sort | sed -n "1p;\$p"'
### lines are kept whole
job -N1 -n 2 <<< 'srun sh -c "printf a; sleep 0.1; printf b; sleep 0.1; echo c"'
### input goes to every task
job -N 2 -n 4 <<< 'printf "x\ny\n" | srun sh -c "echo \$SLURM_PROCID \$(cat)" | sort'
### input to one task or none
job -n 2 <<< 'echo x | srun -i 1 sh -c "echo \$SLURM_PROCID \$(timeout 2 cat)" | sort; echo x | srun --input=none wc -c'
### much input and output
job -N 2 <<< 'seq 200000 | srun md5sum; srun -N1 -n1 -w n2 seq 200000 | md5sum'
### output to a file for each task
job -N 2 <<< 'srun -o %t.%n.%s.txt -e %t.err sh -c "echo o\$SLURM_PROCID; echo e\$SLURM_PROCID >&2"'; tail *.txt *.err
### output to one file
job -n 2 <<< 'srun -o both.txt sh -c "echo o; echo e >&2"; srun -o %J.log true; srun -o none echo lost'; sort both.txt; ls *.log
### output is appended if the job's is
echo old > f; job --open-mode=append <<< 'srun -o f echo new'; cat f; job <<< 'srun -o f echo newer'; cat f
### highest status
job -n 3 <<< 'srun sh -c "exit \$((SLURM_PROCID * 2))" 2> /dev/null; echo $?'
### message of a failed task
job -w n1 <<< 'srun sh -c "exit 3"; echo $?'
### task killed by a signal
job -w n1 <<< 'srun sh -c "kill -9 \$\$"; echo $?' | grep -v Force
### missing command
job <<< 'srun no-such-command 2> err; echo $?; grep -o "No such file or directory" err'
### kill on bad exit
job -N 2 <<< 'srun -K sh -c "[ \$SLURM_PROCID = 1 ] && exit 3; sleep 100; echo survived" 2> /dev/null || echo failed'
### others go on after a bad exit
job -n 2 <<< 'srun sh -c "[ \$SLURM_PROCID = 1 ] && exit 3; sleep 1; echo survived" 2> /dev/null'
### wait ends the rest
job -n 2 <<< 'srun -W 1 sh -c "[ \$SLURM_PROCID = 1 ] && exit; sleep 100; echo survived" 2> /dev/null || echo failed'
### chdir and export
mkdir sub; job <<< 'export A=1; srun -D sub --export=ALL,B=2 sh -c "echo \$A \$B; pwd"; srun --export=B=3 /bin/sh -c "echo \${A-no} \$B"; cd sub; srun pwd'
### distribution
job -N 2 -n 4 --ntasks-per-node=2 <<< 'for m in block cyclic; do srun -m $m sh -c "echo \$SLURM_PROCID \$SLURMD_NODENAME \$SLURM_LOCALID" | sort; done'
### relative and exclude
job -N 2 <<< 'srun -r 1 -N1 -n1 printenv SLURMD_NODENAME; srun -x n1 -N1 -n1 printenv SLURMD_NODENAME'
### each host by name
job -N 2 <<< 'for h in $(scontrol show hostnames); do srun -N1 -n1 -w $h printenv SLURMD_NODENAME; done'
### one task for each node
job -N 2 --ntasks-per-node=2 <<< 'srun -n 2 --ntasks-per-node=1 printenv SLURMD_NODENAME | sort'
### more than the job has
job -N1 -n 2 <<< 'for o in -n3 -N2 "-n2 -c2" --gres=gpu:1 "-w n9"; do srun $o true 2> /dev/null; echo $o $?; done'
### overcommit
job -n 1 <<< 'srun -O -n 3 echo x'
### gpus for each task
job -N1 -n 2 --gpus-per-task=2 <<< 'srun sh -c "echo \$SLURM_PROCID \$CUDA_VISIBLE_DEVICES" | sort'
### all tasks see the gpus of the node
job -N1 -n 2 --gres=gpu:4 <<< 'srun printenv CUDA_VISIBLE_DEVICES SLURM_STEP_GPUS SLURM_GPUS_ON_NODE | sort'
### gpu binding
job -N1 -n 4 --gres=gpu:4 <<< 'for b in single:1 per_task:1; do srun --gpu-bind=$b printenv CUDA_VISIBLE_DEVICES | sort | xargs; done'
### parallel steps get their own gpus
job -N1 -n 4 --gpus=4 <<< 'for i in 1 2 3 4; do srun --exact -n1 --gpus=1 sh -c "echo \$CUDA_VISIBLE_DEVICES > $i.gpu; until [ \$(cat *.gpu | wc -l) = 4 ]; do sleep 0.1; done" & done; wait; sort *.gpu'
### parallel steps get their own nodes
job -N 2 <<< 'for i in 1 2; do srun -N1 -n1 sh -c "echo \$SLURMD_NODENAME > $i.node; until [ \$(cat *.node | wc -l) = 2 ]; do sleep 0.1; done" & done; wait; sort *.node'
### steps wait for room
job -N1 -n 2 <<< 'for i in 1 2 3 4 5; do srun -Q --exclusive -n1 sh -c "touch $i.on; sleep 0.5; ls | grep -c on$ >> counts; rm $i.on" & done; wait; wc -l < counts; sort counts | tail -n 1'
### a step has the whole node unless it is exact
job -N1 -n 2 <<< 'for i in 1 2; do srun -Q -n1 sh -c "mkdir lock && sleep 1 && rmdir lock && echo alone" & done; wait'
### overlap
job -n 1 --mem=300 <<< 'srun --mem=100 sh -c "echo > began; until [ -e gate ]; do sleep 0.1; done; echo first" & until [ -e began ]; do sleep 0.1; done; srun --mem=100 --overlap sh -c "echo second"; touch gate; wait'
### immediate
job -n 1 <<< 'srun sh -c "echo > began; until [ -e gate ]; do sleep 0.1; done" & until [ -e began ]; do sleep 0.1; done; srun -I true 2> /dev/null; echo $?; touch gate; wait'
### signals to srun reach the tasks
job -N 2 <<< 'srun bash -c "trap \"echo saved; exit 0\" USR1; touch \$SLURM_PROCID.on; sleep 100 & wait" & until [ -e 0.on -a -e 1.on ]; do sleep 0.1; done; kill -USR1 $!; wait $!; echo $?'
### terminating srun ends the tasks
job -N 2 <<< 'srun sh -c "echo \$\$ > \$SLURM_PROCID.pid; exec sleep 100" 2> /dev/null & until [ -s 0.pid -a -s 1.pid ]; do sleep 0.1; done; kill $!; wait $! || echo ended; sleep 1; kill -0 $(cat *.pid) 2> /dev/null || echo gone'
### multi-prog
printf '# roles\n0 echo server %%t\n1-2 echo client %%t %%o\n' > conf; job -n 3 <<< 'srun --multi-prog conf | sort'
### a login shell finds srun
printf '#!/bin/bash -l\nexec srun echo task\n' > a.sh; await $(submit -n 2 -o out a.sh); cat out
### options that only bind or hush
job -n 2 -c 2 <<< 'srun -u --mpi=none -J step --mem=50 -c 2 --kill-on-bad-exit=0 -Q echo ran; srun -n1 --cpu-bind=q --cpus-per-task=2 2> /dev/null sh -s <<< "echo \$SLURM_CPUS_PER_TASK"'
### unknown option
job <<< 'srun --no-such true 2> /dev/null; echo $?'
