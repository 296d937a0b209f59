import os

from dask.distributed import Client
from dask_jobqueue import SLURMCluster

if __name__ == "__main__":
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    size = {"cores": 2, "processes": 1, "memory": "1GB", "walltime": "00:10:00"}
    extra = ["--host", "127.0.0.1", "--no-dashboard"]
    with SLURMCluster(**size, scheduler_options=loopback, worker_extra_args=extra) as cluster:
        cluster.scale(jobs=2)
        with Client(cluster) as client:
            client.wait_for_workers(2)
            print(sum(client.gather(client.map(abs, range(100)))))
            print(len(set(client.run(os.getenv, "MLSCHED_JOB_ID").values())))
