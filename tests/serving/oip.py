"""Sending queries as NVIDIA's client does."""

import numpy as np
import torch
import tritonclient.http as triton


def client(url, **options):
    return triton.InferenceServerClient(url.removeprefix("http://"), **options)


def infer(connection, name, arrays, binary=True, **options):
    metadata = connection.get_model_metadata(name, headers=options.get("headers"))
    inputs = [
        triton.InferInput(tensor["name"], list(array.shape), tensor["datatype"])
        for tensor, array in zip(metadata["inputs"], arrays, strict=True)
    ]
    for given, array in zip(inputs, arrays, strict=True):
        given.set_data_from_numpy(np.asarray(array), binary_data=binary)
    outputs = [triton.InferRequestedOutput(t["name"], binary) for t in metadata["outputs"]]
    result = connection.infer(name, inputs, outputs=outputs, **options)
    return [result.as_numpy(tensor["name"]) for tensor in metadata["outputs"]]


def assert_same(connection, name, module, tensors, binary=True, **options):
    served = infer(connection, name, tensors, binary, **options)
    with torch.inference_mode():
        direct = module(*tensors)
    expected = list(direct.values()) if isinstance(direct, dict) else [direct]
    torch.testing.assert_close([torch.tensor(array) for array in served], expected)
