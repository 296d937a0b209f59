import pytest
import torch

from mlsched.serving import models
from mlsched.serving.catalogue import BUILT_IN
from tests.serving import oip

SIZES = (1, 2, 3, 31, 64, 165, 511, 1023, 1024)


@pytest.mark.parametrize("name", BUILT_IN)
def test_nvidias_client_gets_what_a_built_in_model_gives(cluster, name):
    url = cluster.json("serve", name, "--slo=1s", "--cpus=2", "--batch-size=48")["url"]
    module, example = models.build(name)
    with oip.client(url) as client:
        for size in SIZES:
            for binary in (True, False):
                oip.assert_same(client, name, module, [t[-size:] for t in example], binary)


@pytest.mark.parametrize("batch", [None, {}, {"max": 16}, {"min": 4, "max": 2048}])
def test_nvidias_client_gets_what_an_export_gives(cluster, tmp_path, batch):
    module = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2))
    dynamic = None if batch is None else ({0: torch.export.Dim("items", **batch)},)
    program = torch.export.export(module, (torch.randn(8, 6),), dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "my model.pt2")
    url = cluster.json("serve", tmp_path / "my model.pt2", "--slo=1s")["url"]
    with oip.client(url) as client:
        for size in SIZES:
            oip.assert_same(client, "my_model", module, [torch.randn(size, 6)])
