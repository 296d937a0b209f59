### says the id
sbatch --wrap true
sbatch --parsable --wrap true
sbatch -Q --wrap true
### default output file
id=$(submit --wrap 'echo out; echo err >&2'); await $id; ls; cat slurm-$id.out
### script from a file with arguments
printf '#!/bin/sh\necho "$# $1|$2|$3"\n' > a.sh
id=$(submit -o out a.sh 'x y' -N5 --time); await $id; cat out; sacct -nXP -o JobName -j $id
### names of jobs
printf '#!/bin/sh\ntrue\n' > a.sh
for id in $(held) $(submit -H ./a.sh) $(submit -H < a.sh) $(submit -H /dev/stdin < a.sh); do squeue -h -o %j -j $id; scancel $id; done
### script is read at submission
printf '#!/bin/sh\necho first\n' > a.sh
id=$(submit -H -o out a.sh); echo 'echo second' >> a.sh; scontrol release $id; await $id; cat out
### interpreter with arguments
printf '#!/bin/bash -e\nfalse\necho not reached\n' > a.sh; verdict $(submit -o out a.sh); cat out
### other interpreter
printf '#!/usr/bin/env perl\n#SBATCH -J p\nprint "$ENV{SLURM_JOB_NAME}\\n";\n' > a; await $(submit -o out a); cat out
### long script
{ echo '#!/bin/sh'; yes '# one of many lines that a generator wrote' | head -n 40000; echo 'echo end'; } > a.sh
await $(submit -o out a.sh); cat out
### script that is not utf-8
printf '#!/bin/sh\n# caf\351\nprintf "\351" | od -An -tx1\n' > a.sh; await $(submit -o out a.sh); cat out
### flags override variables, which override directives
printf '#!/bin/sh\n#SBATCH -J directive -H\ntrue\n' > a.sh
for id in $(submit a.sh) $(SBATCH_JOB_NAME=variable submit a.sh) $(SBATCH_JOB_NAME=variable submit -J flag a.sh); do squeue -h -o %j -j $id; scancel $id; done
### the last of a repeated option counts
id=$(held -J a -J b -t 5 -t 7); squeue -h -o '%j %l' -j $id; scancel $id
### directives that do not count
job <<'END'
##SBATCH -J commented
  #SBATCH -J indented
#sbatch -J lower
# SBATCH -J spaced
squeue -h -j $SLURM_JOB_ID -o %j
#SBATCH -J late
END
### quotes and comments in directives
job <<'END'
#SBATCH --job-name="two words" # a comment
#SBATCH --comment='a # b' -c 2
show JOB_NAME CPUS_PER_TASK; squeue -h -j $SLURM_JOB_ID -o %k
END
### abbreviations
id=$(held --job=short --cpus-per-t 2 --ntasks-per-n=3 --part small); squeue -h -o '%j %C %P' -j $id; scancel $id
### joined short options
id=$(submit -HJx -t5 -c2 --wrap true); squeue -h -o '%j %l %C %r' -j $id; scancel $id
### time formats
for t in 90 1:02:00 100:00:00 2-1 1-0:30 1-0:1:0 120:00 0 UNLIMITED infinite; do id=$(held -t $t); squeue -h -o %l -j $id; scancel $id; done
### memory formats
for m in --mem=500 --mem=2G --mem=1500M --mem=2048 --mem=2gb --mem=1048576K --mem-per-cpu=300; do id=$(held $m); squeue -h -o %m -j $id; scancel $id; done
### output and error apart
await $(submit -o o.txt -e e.txt --wrap 'echo out; echo err >&2'); tail o.txt e.txt
### error only
await $(submit -e e.txt --wrap 'echo out; echo err >&2'); tail slurm-* e.txt
### patterns in file names
await $(submit -w n1 -J name -o '%x.%j.%u.%n.%t.%%.%6j.%A.%a' --wrap true); ls
### pattern of the step
await $(submit -o '%J.%s' --wrap true); ls
### no output file
await $(submit -o /dev/null --wrap 'echo x') $(submit -o none --wrap 'echo x'); ls
### open modes
echo old | tee a b > c
await $(submit -o a --wrap 'echo new') $(submit -o b --open-mode=append --wrap 'echo new') $(submit -o c --open-mode=truncate --wrap 'echo new'); tail a b c
### input
echo given > in; job -i in <<< 'cat'; job <<< 'wc -c'
### chdir
mkdir sub; await $(submit -D sub -o out --wrap 'pwd; echo $SLURM_SUBMIT_DIR'); cat sub/out
### export all
A=1 job --export=ALL,B=2 <<< 'echo $A $B'; A=1 job --export=B=2,ALL <<< 'echo $A $B'; A=1 job <<< 'echo $A'
### export some
A=1 C=3 job --export=A,B=2 <<< 'echo ${A-no} ${B-no} ${C-no} $SLURM_EXPORT_ENV'
### export none
A=1 job --export=NONE <<< 'echo ${A-no} $SLURM_EXPORT_ENV'
### umask and exported functions
umask 027; greet() { echo hello; }; export -f greet; job <<< 'umask; greet'; stat -c %a out
### exit statuses
verdict $(submit --wrap 'exit 0'); verdict $(submit --wrap 'exit 3'); verdict $(submit --wrap 'no-such-command')
### killed by a signal
verdict $(submit --wrap 'kill -USR1 $$')
### wait
sbatch --wait --wrap 'echo done > file; exit 5'; echo $?; cat file
### wait for an array
sbatch -W -Q -a 1-3 --wrap 'exit $SLURM_ARRAY_TASK_ID'; echo $?
### test only
sbatch --test-only -J test-only --wrap true; echo $?; squeue -h -n test-only
### begin
id=$(submit --begin=now+1hour --wrap true); eventually sh -c "squeue -h -j $id -o %r | grep -q Begin"; squeue -h -j $id -o '%T %r %S'; scancel $id
start=$(date +%s); job -b now+3 <<< "echo \$((\$(date +%s) - $start >= 3))"
id=$(submit -b 2040-01-02T03:04 --wrap true); eventually sh -c "squeue -h -j $id -o %r | grep -q Begin"; squeue -h -j $id -o %S | tr T ' '; scancel $id
### partition
job -p small <<< 'show JOB_PARTITION JOB_NODELIST'
### constraints
for c in fast big 'fast|big' 'big&big'; do job -C "$c" -x "$([ "$c" = 'fast|big' ] && echo n1)" <<< 'echo $SLURMD_NODENAME'; done
### nodelist and exclude
job -w n2 <<< 'show JOB_NODELIST'; job -x n2 <<< 'show JOB_NODELIST'; job -w 'n[1-2]' <<< 'show JOB_NODELIST JOB_NUM_NODES'
### harmless options
job --mail-type=END --mail-user=a@example.org --wckey=k --nice=10 --hint=nomultithread -s --no-kill --time-min=1 -t 2 <<< 'echo ran'
### unknown option
refused 'unrecognized option' sbatch --no-such --wrap true
### ambiguous option
refused 'ambiguous' sbatch --cpus=2 --wrap true
### unknown directive
printf '#!/bin/sh\n#SBATCH --cpus-per-tsak=2\ntrue\n' > a.sh; refused 'unrecognized option' sbatch a.sh
### bad values
for o in --time=soon --mem=lots --nodes=x --ntasks=0 --cpus-per-task=x --signal=NOPE --open-mode=x --begin=someday --array=5-1; do sbatch $o --wrap true 2> /dev/null || echo refused $o; done
### missing script
refused 'Unable to open file' sbatch missing.sh
### no interpreter
echo true > a.sh; refused 'does not look like a batch script' sbatch a.sh
### empty script
refused 'Batch script is empty' sbatch < /dev/null
### wrap with a script
printf '#!/bin/sh\ntrue\n' > a.sh; refused 'not permitted with --wrap' sbatch --wrap true a.sh
### unknown partition
refused 'Invalid partition name specified' sbatch -p nowhere --wrap true
### unknown feature
refused 'Invalid feature specification' sbatch -C nothing --wrap true
### unknown node
refused 'Invalid node name specified' sbatch -w n9 --wrap true
### unknown resource
refused 'Invalid generic resource (gres) specification' sbatch --gres=fpga:1 --wrap true
### too large
for o in -c9 -N3 -n17 --gres=gpu:5 --gpus=9 --mem=900T --gres=gpu:h900:1 --reservation=none --licenses=none; do sbatch $o --wrap true 2> /dev/null; echo $o $?; done
### two kinds of memory
sbatch --mem=100 --mem-per-cpu=100 --wrap true || echo refused
### spaces in a wrapped command
await $(submit -o out --wrap="echo 'a  b' \$SLURM_JOB_NAME"); cat out
### lower bound of nodes
job -N 1-2 -n 1 <<< 'show JOB_NUM_NODES'
### the program named script is not shadowed
job <<< 'command -v script'
