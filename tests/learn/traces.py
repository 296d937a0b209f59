import random


def write_history(path, jobs=160):
    """One busy GPU, for jobs of a quick family and of a slow one."""
    draws, rows = random.Random(0), ["record,id,family,submitted_at,run_seconds,cpus,gpus,mem_mib"]
    rows.append("node,n1,,,,1,1,1000")
    for number in range(jobs):
        family, seconds = draws.choice((("quick", 60), ("quick", 60), ("slow", 3000)))
        rows.append(f"job,j{number},{family},{number * 600},{seconds},1,1,")
    path.write_text("\n".join(rows))
    return path
