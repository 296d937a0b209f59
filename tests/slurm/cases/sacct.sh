### default columns
id=$(submit -J counted -c 2 --wrap 'exit 2'); await $id; sacct -j $id | sed '3,$s/root/    /'
### parsable
id=$(submit -J p --wrap true); await $id; sacct -j $id -P -o jobid,jobname,state; sacct -j $id -Xp -o JobID,State; sacct -j $id -XnP --delimiter=, --format=JobIDRaw,ExitCode
### brief
id=$(submit --wrap true); await $id; sacct -b -X -j $id
### widths
id=$(submit -t 5 -w n1 -J a-very-long-job-name --wrap true); await $id; sacct -X -j $id -o JobName,ExitCode%6,Partition%-25,State%12,NCPUS,NNodes,User,NodeList%-4,Start,Timelimit
### fields of a finished job
id=$(submit -w n2 -p small -t 90 -n 2 --mem=300M --comment=note --gres=gpu:1 --wrap true); await $id
sacct -XP -j $id -o Partition,User,UID,Cluster,NodeList,NNodes,NCPUS,ReqCPUS,ReqMem,Timelimit,TimelimitRaw,Submit,Start,End,WorkDir,Comment,AllocTRES,ReqTRES,DerivedExitCode
### fields of a pending job
id=$(submit -b now+1hour -t 5 --wrap true); eventually is_accounted $id; sacct -P -j $id -o State,Start,End,Elapsed,ElapsedRaw,NodeList,AllocTRES,ExitCode; scancel $id
### a running job
id=$(submit --wrap 'echo > began; sleep 100'); appears began; eventually sh -c "sacct -nP -j $id -o State | grep -c RUNNING | grep -q 2"; sacct -nP -j $id -o JobID,State,End; scancel $id
### elapsed time
id=$(submit --wrap 'sleep 1'); await $id; sacct -nXP -j $id -o Elapsed,CPUTime | tr 1-9 0
### the batch step
id=$(submit --wrap 'exit 4'); await $id; sacct -nP -j $id.batch -o JobID,JobName,State,ExitCode,User,Timelimit,Partition
### by name, state and time
a=$(submit -J sought --wrap true); b=$(submit -J sought --wrap false); await $a $b
sacct -nXP --name sought -o State; sacct -nXP --name=sought -s F -S now-1hour -E now+1 -o State; sacct -nXP --name sought -S 2040-01-01 -E 2041-01-01 -o State
sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime $(date -d yesterday +%FT%H:00) --endtime now --name sought
### several jobs
a=$(submit -J one --wrap true); b=$(submit -J two --wrap true); await $a $b; sacct -nXP -o JobName -j $b,$a; sacct -nXP -o JobName -u root -a -j $a
### abbreviated fields
id=$(submit --wrap true); await $id; sacct -XP -j $id -o jobid,stat,exit,jobn; SACCT_FORMAT=State sacct -XP -j $id
### unknown job
sacct -j 999999 -P -o JobID,State; echo $?
### unknown field
refused 'Invalid field requested' sacct -o NoSuch
