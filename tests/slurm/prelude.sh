# What every case may call.

# Repeats a command until it succeeds.
eventually() {
  for _ in $(seq 700); do
    "$@" && return
    sleep 0.3
  done
  echo "never: $*"
  exit 99
}
is_gone() { [ -z "$(squeue -h -j "$1" 2>/dev/null)" ]; }
is_in() { [ "$(squeue -h -t all -o %T -j "$2")" = "$1" ]; }
# Slurm's accounting hears of a job late, and at first without its name.
is_accounted() { sacct -n -X -P -o State,JobName -j "$1" > .states && [ -s .states ] && ! grep -q allocation .states; }
is_settled() { is_accounted "$1" && ! grep -qE 'PENDING|RUNNING|REQUEUED' .states; }
await() { for each; do eventually is_gone "$each"; eventually is_settled "$each"; done; }
appears() { eventually test -s "$1"; }

# Prints how jobs ended.
verdict() { await "$1"; sacct -n -X -P -o State,ExitCode -j "$1"; }
submit() { sbatch --parsable "$@"; }
held() { sbatch --parsable --hold --wrap true "$@"; }

# Runs standard input as a bash script with these options, and prints its output.
job() {
  id=$({ echo '#!/bin/bash'; cat; } | submit -o out "$@") || return
  eventually is_gone "$id"
  cat out
}

# Prints a failing command's status, and the part of its message that matches.
refused() {
  "${@:2}" 2> .error
  echo "status $?"
  grep -o -m 1 "$1" .error
}

# In a job: prints the SLURM_ variables that are named.
show() { for name; do name=SLURM_$name; echo "$name=${!name-unset}"; done; }
export -f show
