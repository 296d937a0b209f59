### afterok
a=$(submit -H --wrap 'echo a >> log'); b=$(submit -d afterok:$a --wrap 'echo b >> log')
eventually sh -c "squeue -h -j $b -o %r | grep -q Dep"; squeue -h -j $b -o '%T %r %E'; scontrol release $a; await $b; cat log
### afterok on a failure
a=$(submit -H --wrap false); b=$(submit -d afterok:$a --wrap 'touch ran'); scontrol release $a; await $b; sacct -nXP -o State -j $b; ls ran
### afterok on a job that has failed already
a=$(submit --wrap false); await $a; b=$(submit -d afterok:$a --wrap true); echo $?; await $b; sacct -nXP -o State -j $b
### afterok on a job that has succeeded already
a=$(submit --wrap true); await $a; verdict $(submit -d afterok:$a --wrap true)
### afternotok and afterany
a=$(submit -H --wrap false); b=$(submit -d afternotok:$a --wrap true); c=$(submit -d afterany:$a --wrap true); d=$(submit -d $a --wrap true)
scontrol release $a; verdict $b; verdict $c; verdict $d
### after waits for the start
a=$(submit -H --wrap 'until [ -e gate ]; do sleep 0.2; done'); b=$(submit -d after:$a --wrap 'touch gate'); scontrol release $a; verdict $b; verdict $a
### all of several
a=$(held); b=$(held); c=$(submit -d afterok:$a:$b --wrap true); scontrol release $a; await $a; squeue -h -j $c -o %T; scontrol release $b; verdict $c
### any of several
a=$(held); b=$(held); c=$(submit -d "afterok:$a?afterok:$b" --wrap true); scontrol release $b; verdict $c; scancel $a
### singleton
for i in 1 2 3; do id=$(submit -J single -d singleton --wrap "echo in $i >> log; sleep 0.5; echo out $i >> log"); done; await $id; cat log
### bad kind
refused 'Job dependency problem' sbatch -d whenever:1 --wrap true
### singleton beside afterok
a=$(submit -H -J twin --wrap false); b=$(submit -J twin -d afterok:$a,singleton --wrap true); scontrol release $a; await $b; sacct -nXP -o State -j $b
