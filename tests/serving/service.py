import json
from contextlib import closing
from http.client import HTTPConnection

from tritonclient.utils import InferenceServerException

from tests.serving import oip, own_model
from tests.surface.listing import check_json

MODEL = f"{own_model.__file__}:build"
MODULE = own_model.build()[0]
TOKEN = {"Authorization": "Bearer sesame"}


class Service:
    """A user's model, served with a token."""

    @classmethod
    def on(cls, make_cluster, *flags, gpus=0):
        cluster = make_cluster(env={"MLSCHED_TOKEN": "sesame"})
        return cls(cluster.up("--cpus=2", f"--gpus={gpus}"), *flags)

    def __init__(self, cluster, *flags):
        self.cluster = cluster
        started = cluster.json("serve", MODEL, "--name=own", *flags)
        check_json("Served", started)
        self.url, self.job = started["url"], cluster.client.job(started["id"])

    def fetch(self, path, body=None, headers=TOKEN):
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            return (response := connection.getresponse()).status, json.load(response)

    def status(self):
        return self.fetch("/mlsched/own/status")[1]

    def engines(self):
        return {engine["pid"]: engine["core"] for engine in self.status()["engines"]}

    def check(self, tensors, **options):
        with oip.client(self.url) as client:
            oip.assert_same(client, "own", MODULE, tensors, headers={**TOKEN}, **options)
        return "200"

    def attempt(self, tensors):
        try:
            return self.check(tensors)
        except InferenceServerException as error:
            return f"{error.status()} {error.message()}"
