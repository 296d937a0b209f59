### hostnames
scontrol show hostnames 'a[08-10,3],b,c[1-2]x[1-2]'; SLURM_NODELIST='g[1-2]' scontrol show hostname
### hostlist
scontrol show hostlist a1,a2,a3,b,a5,c01,c02; scontrol show hostlistsorted a3,a1,a2
### a pending job
printf '#!/bin/sh\ntrue\n' > a.sh; id=$(submit -H -J shown -t 30 -N 2 -n 4 -c 2 -o o.%j -e e.txt --comment=note a.sh)
scontrol show job $id | grep -oE '\b(JobId|JobName|UserId|JobState|Reason|Dependency|Requeue|Restarts|BatchFlag|ExitCode|RunTime|TimeLimit|SubmitTime|StartTime|EndTime|Partition|NodeList|NumCPUs|NumTasks|CPUs/Task|Command|WorkDir|Comment|StdErr|StdIn|StdOut)=\S*'; scancel $id
### a finished job
id=$(submit -w n2 --wrap 'exit 3'); await $id; scontrol -o show job=$id | grep -oE '\b(JobState|Reason|ExitCode|NodeList|BatchHost|NumNodes|StdOut|StdErr|Command)=\S*'; scontrol show -o jobid $id | wc -l
### an array
id=$(held -a 1-3%2); scontrol show job $id | grep -oE '\bArray\w*=\S*'; scancel $id
### unknown job
refused 'Invalid job id specified' scontrol show job 999999; refused 'Invalid job id specified' scontrol hold 999999; refused 'Invalid job id specified' scontrol requeue 999999
### hold and release
id=$(submit -b now+1hour --wrap true); scontrol uhold $id; squeue -h -j $id -o %r; scontrol release $id; eventually sh -c "squeue -h -j $id -o %r | grep Begin"; scancel $id
### update
id=$(held -t 5); scontrol update JobId=$id TimeLimit=20 JobName=renamed; squeue -h -j $id -o '%j %l'; scontrol update job $id timelimit=+10; squeue -h -j $id -o %l; scancel $id
### a node
scontrol show node n1 | grep -oE '\b(NodeName|CPUTot|AvailableFeatures|Gres|Partitions)=\S*'; scontrol show node n9 > /dev/null; echo $?
### a partition
scontrol show partition small | grep -oE '\b(PartitionName|Default|MaxTime|Nodes|State|TotalCPUs|TotalNodes)=\S*'
### config
scontrol show config | grep -E '^(ClusterName|MinJobAge|SelectType) '; scontrol ping | grep -o 'is UP'
### unknown command
refused 'invalid keyword' scontrol nonsense
