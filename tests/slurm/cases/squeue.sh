### default columns
id=$(held -J a-rather-long-name); squeue -j $id; scancel $id
### long columns
id=$(held -J long -t 90 -N 2); squeue -l -j $id | tail -n +2; scancel $id
### a running job
id=$(submit -w n1 -t 10 -c 2 --wrap 'echo > began; sleep 100'); appears began; squeue -j $id -o '%i|%t|%T|%N|%B|%R|%r|%D|%C|%l|%S|%e|%V'; squeue -h -j $id -o '%M %L' | tr 0-9 0 | cut -c 1-4; scancel $id
### a pending job
id=$(held -p small -C big --gres=gpu:2 -c 2 --comment=note -t 1-2); squeue -j $id -o '%A|%b|%B|%c|%C|%D|%e|%E|%f|%F|%K|%k|%l|%L|%M|%N|%P|%R|%S|%u|%U|%Z'; scancel $id
### widths
id=$(held -J abcdef); squeue -j $id -o '[%3j][%.3j][%9j][%.9j][%2t][%.6i] end'; scancel $id
### named fields
id=$(held -J named -t 5); squeue -j $id -O jobid,name:8,StateCompact:.4,UserName:'|',Reason:12,TimeLimit,NumNodes:3,NumCPUs:3,JobArrayID; scancel $id
### paths
printf '#!/bin/sh\ntrue\n' > a.sh; id=$(submit -H -o o.txt a.sh); squeue -h -j $id -O 'Command:|,WorkDir:|,StdOut:|'; scancel $id
### format from a variable
id=$(held -J varied); SQUEUE_FORMAT='%j %T' squeue -j $id; SLURM_TIME_FORMAT=%Y squeue -h -j $id -o %V | wc -c; scancel $id
### by name, user and partition
a=$(held -J pick1); b=$(held -J pick2 -p small); squeue -h -n pick1,pick2 -S j -o %j; squeue -h -n pick1,pick2 -p small --me -o %j; squeue -h -n pick1 -u root -o %j; squeue -h -n pick1 -u nobody; scancel $a $b
### by state
a=$(held -J stated); b=$(submit -J stated --wrap true); await $b
for t in '' -tall -tPD --states=completed -tR,CD; do echo "$t:" $(squeue -h -n stated $t -o %t | sort); done; scancel $a
### sorted
a=$(held -J sorta -t 9); b=$(held -J sortb -t 10); for s in j -j l -l -i; do squeue -h -j $a,$b -S $s -o %j | xargs; done; scancel $a $b
### finished job
id=$(submit --wrap false); await $id; squeue -j $id; echo $?; squeue -h -t all -j $id -o '%t %T %r'
### unknown job
refused 'Invalid job id specified' squeue -j 999999
### unknown job among others
id=$(held); squeue -h -j $id,999999 -o %t; echo $?; scancel $id
### bad input
squeue -t nonsense > /dev/null; echo $?; squeue --no-such; echo $?; squeue -j abc; echo $?
